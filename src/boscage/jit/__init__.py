"""The compilation layer: decorators, intrinsics, SIMD vectors, structs and the kernel cache."""
