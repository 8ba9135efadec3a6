"""The benchmark cases and their variants. A CPU gets fewer cases, and smaller batches at long lengths."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple


class ModelShape(NamedTuple):
    name: str
    batch: int  # the host's default
    length: int
    horizon: int

    @property
    def is_long(self) -> bool:
        return self.length + self.horizon >= 720


LENGTHS = (96, 192, 336, 720, 1440, 2880)
COMMON_BATCHES = (32, 128)
OPERATORS = ("prob_attention", "auto_correlation", "decomposition")
LAYERS = ("informer_attention", "informer_encoder", "autoformer_attention", "autoformer_encoder")
MODELS = (
    ModelShape("nf_autoformer", 1024, 96, 24),
    ModelShape("nf_informer", 1024, 96, 24),
    ModelShape("authors_autoformer", 32, 96, 96),
    ModelShape("authors_informer", 32, 96, 96),
    ModelShape("hf_autoformer", 64, 96, 24),
    ModelShape("hf_informer", 64, 96, 24),
    ModelShape("authors_autoformer", 32, 96, 720),
    ModelShape("authors_informer", 32, 720, 96),
    ModelShape("nf_dlinear", 1024, 96, 24),
)
FORECASTING = ("read", "load_batch", "autoformer_step", "informer_step", "autoformer_forecast", "informer_forecast")
FORECASTING_PACKAGES = ("pandas", "charset_normalizer", "safetensors", "tqdm")
FIT_STEP_COUNT = 100
MODES, DTYPES = ("train", "infer"), ("fp32", "bf16")
TITLES = {
    "prob_attention": "ProbSparse attention",
    "auto_correlation": "Auto-Correlation",
    "decomposition": "Decomposition",
    "nf_autoformer": "NeuralForecast Autoformer",
    "nf_informer": "NeuralForecast Informer",
    "nf_dlinear": "NeuralForecast DLinear",
    "authors_autoformer": "Authors' Autoformer",
    "authors_informer": "Authors' Informer",
    "hf_autoformer": "Hugging Face Autoformer",
    "hf_informer": "Hugging Face Informer",
}


@dataclass(frozen=True)
class Case:
    """`role` is "headline" for a model's or an operator's default shapes, or names how the case differs from them."""

    group: str
    name: str
    batch: int
    length: int
    heads: int = 8
    head_dim: int = 64
    horizon: int = 0
    mode: str = "train"
    dtype: str = "fp32"
    variants: tuple[str, ...] = ("tsfast", "stock")
    role: str = "headline"
    is_quick: bool = False
    is_tiny: bool = False

    @property
    def shape(self) -> str:
        suffix = f"out{self.horizon}" if self.horizon else f"H{self.heads}-E{self.head_dim}"
        return f"B{self.batch}-L{self.length}-{suffix}"

    @property
    def id(self) -> str:
        return f"{self.group}-{self.name}-{self.mode}-{self.dtype}-{self.shape}"

    @property
    def title(self) -> str:
        return f"{TITLES[self.name]}, B={self.batch}, {self.length} in, {self.horizon} out"

    @property
    def is_headline_step(self) -> bool:
        return (self.group, self.role, self.mode, self.dtype) == ("step", "headline", "train", "fp32")

    def shrink_sizes(self) -> "Case":
        """The same code path at a size for tests. The length keeps its parity."""
        length, horizon = 48 + self.length % 2, min(self.horizon, 8)
        return replace(self, batch=2, length=length, heads=2, head_dim=16, horizon=horizon, is_tiny=True)


def _generate_operator_cases(name: str, is_gpu: bool) -> Iterator[Case]:
    variants = ("tsfast", "stock", "pytorch") if is_gpu else ("tsfast", "stock")
    sdpa = ("sdpa",) if name == "prob_attention" else ()
    for mode, dtype, length in product(MODES, DTYPES, LENGTHS):
        is_main, is_common_length = (mode, dtype) == ("train", "fp32"), length in (96, 720)
        if is_gpu or is_main or (is_common_length and (mode, dtype) != ("infer", "bf16")):
            batch = 32 if is_gpu else min(32, 16 * 720 // length)
            case = Case("operator", name, batch, length, mode=mode, dtype=dtype, is_quick=is_main and is_common_length)
            yield replace(case, variants=variants + sdpa + (("compiled_stock",) if is_main else ()))
    for role, *shape in [
        ("narrow", 1024, 96, 4, 32),
        ("single", 1, 96, 8, 64),
        ("single", 1, 720, 8, 64),
        ("other", 32, 48, 8, 64),
        ("other", 7, 97, 3, 20),
        ("other", 16 if is_gpu else 1, 16384, 4, 32),
    ]:
        yield Case("operator", name, *shape, variants=variants, role=role, is_quick=role == "single")
    for batch, length in [(10, 2003), (1, 20011)]:
        yield Case("operator", name, batch * (4 if is_gpu else 1), length, variants=("tsfast",), role="scaling")


def _generate_layer_cases(is_gpu: bool) -> Iterator[Case]:
    for name, mode, dtype, length in product(LAYERS, MODES, DTYPES, (96, 720)):
        if is_gpu or (dtype == "fp32" and (mode == "train" or length == 96)):
            batch = 32 if is_gpu or length == 96 else 4
            is_quick = (mode, dtype, length) == ("train", "fp32", 96)
            yield Case("layer", name, batch, length, mode=mode, dtype=dtype, role="other", is_quick=is_quick)


def _generate_step_cases(model: ModelShape, is_gpu: bool) -> Iterator[Case]:
    is_authors = model.name.startswith("authors")
    is_headline_model = not model.is_long and model.name != "nf_dlinear"
    base_variants = ("tsfast", "eager", "stock") if is_gpu else ("tsfast", "stock")
    variants = (*base_variants, "models") if is_authors else base_variants
    for mode, dtype in product(MODES, DTYPES):
        if not is_gpu and dtype == "bf16" and not (is_authors and is_headline_model and mode == "train"):
            continue
        batch = model.batch if is_gpu or (not model.is_long and dtype == "fp32") else 8
        case = Case("step", model.name, batch, model.length, horizon=model.horizon, mode=mode, dtype=dtype)
        case = replace(case, variants=variants, role="other")
        if (mode, dtype) == ("train", "fp32") and is_headline_model:
            compiled = ("reduce_overhead_stock",) if is_gpu else ("compiled_stock", "compiled_tsfast")
            yield replace(case, variants=variants + compiled, role="headline", is_quick=is_gpu or batch < 1024)
            for common_batch in sorted(set(COMMON_BATCHES) - {batch}):
                yield replace(case, batch=common_batch, variants=base_variants, role="common")
        else:
            yield replace(case, role="long" if model.is_long else "other")
        if dtype == "fp32":
            yield replace(case, batch=1, role="single")


def list_cases(is_gpu: bool) -> list[Case]:
    """The cases that are timed by repeated calls."""
    cases = [case for name in OPERATORS for case in _generate_operator_cases(name, is_gpu)]
    cases += _generate_layer_cases(is_gpu)
    cases += [case for model in MODELS for case in _generate_step_cases(model, is_gpu)]
    for name in FORECASTING:
        mode, batch = ("train", 32) if name.endswith(("step", "batch")) else ("infer", 1)
        cases.append(Case("forecasting", name, batch, 96, horizon=96, mode=mode, variants=("tsfast",)))
    return cases


def list_one_shot_cases() -> list[Case]:
    """The GPU cases that are timed once: `NeuralForecast.fit`, and the first step of a process."""
    steps = {case.name: case for case in list_cases(is_gpu=True) if case.is_headline_step}
    fits = [
        replace(steps[name], group="fit", variants=("tsfast", "stock")) for name in ("nf_autoformer", "nf_informer")
    ]
    first_steps = [
        replace(steps[name], group="first_step", variants=("stock", "warm_cache", "cold_cache"))
        for name in ("nf_autoformer", "authors_informer")
    ]
    return fits + first_steps


def list_counted_cases() -> list[Case]:
    """The steps whose launches and bytes `bench.counts` counts."""
    cases = [Case("step", model.name, model.batch, model.length, horizon=model.horizon) for model in MODELS]
    return [replace(case, variants=("stock", "tsfast") + ("models",) * ("authors" in case.name)) for case in cases]
