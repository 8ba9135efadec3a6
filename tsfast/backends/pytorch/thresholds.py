"""The sizes at which this backend changes its code path. They are looked up at every call, so a test can lower them."""

# Below these, `auto` leaves a CPU call to the reference or to a patched module's own code.
MIN_TUNED = {
    "scores": 1 << 17,  # ProbSparse, by its dense scores
    "layer": 3 << 16,  # a layer of transformers' Informer, by its input or one head's scores
    "series": 1 << 14,  # DLinear's decomposition, by its input
}

# Slices, in elements
THREAD_CHUNK = 1 << 19  # for each of a CPU's threads, up to MAX_CHUNK in all
ACCELERATOR_CHUNK = 1 << 25  # launches cost more there than cache misses
MAX_CHUNK = 1 << 22  # the C allocator reuses blocks of this many floats, but maps larger ones afresh
MIN_PREFETCH = 1 << 18  # a smaller tensor is likely to be in cache already
MIN_LANES = 64  # the fewest channels that are worth decomposing together

# Projections. Below these, setting oneDNN up and repacking the weights outweigh its speed.
MIN_ONEDNN_MULTIPLICATIONS = 1 << 23
MIN_CONVOLVED_ROWS = 64

MIN_BULK_DRAW = 1 << 15  # below it, seeding a second generator for dropout costs more than it saves
MIN_FUSED_NORM = 1 << 20  # below it, PyTorch's own calls are as fast

# ProbSparse
SCORE_TILE = 1 << 21  # dense scores are taken this many at a time for each sample
DENSE_PER_SAMPLED = 3  # a gathered dot product costs about this many dense ones
MAX_POOLED_ROW = 32  # PyTorch takes the maxima of shorter rows faster by pooling
FEW_ELEMENTS = 1 << 16  # up to here, a further call costs more than it saves

MAX_GRAM_LENGTH = 128  # beyond it, the FFT gives lag scores faster

# Moving averages
MAX_GATHERED_WINDOW = 48
MIN_GATHERED_CHANNELS = 16
FEW_ROWS = 1024
MAX_DATA_CHANNELS = 15  # up to here, a series is averaged in float64
