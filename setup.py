from setuptools import find_packages, setup

# `kernels/` is a source root, not a package: transformers imports Hugging Face's `kernels`, which ours would shadow.
setup(
    packages=find_packages(include=["tsfast", "tsfast.*"]) + find_packages("kernels"),
    package_dir={"tsfast": "tsfast", "tsfast_kernels": "kernels/tsfast_kernels"},
)
