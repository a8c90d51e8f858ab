"""Triton kernels, each beside the function that launches it.

An integer that changes from step to step is either a grid size or listed in `do_not_specialize`,
so that serving never waits for a compile. Offsets that can pass 2**31 are int64.
"""
