"""Implement `boscage warmup`: fill the kernel cache."""

from boscage.cli.output import print_result


def run_warmup() -> None:
    """Compile every kernel for this processor now, as when building an image. NUMBA_CACHE_DIR sets the directory."""
    from boscage.estimators.warmup import compile_all_kernels

    print_result(f"The kernels are in {compile_all_kernels()}")
