"""Package layout. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# kernels/ is a source root and never a package: transformers imports a PyPI package of that name.
setup(
    packages=find_packages(include=["gpt1", "gpt1.*"]) + find_packages("kernels"),
    package_dir={"gpt1": "gpt1", "gpt1_kernels": "kernels/gpt1_kernels"},
    package_data={"gpt1": ["py.typed"], "gpt1_kernels": ["py.typed"]},
)
