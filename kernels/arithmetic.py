"""The version of the arithmetic that docs/kernels.md specifies. No torch."""

# Part of every fingerprint. It rises with each change that alters a bit of any logit or sample.
ARITHMETIC_VERSION = 1
