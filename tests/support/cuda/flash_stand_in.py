"""What FlashAttention's compiled `varlen_fwd` demands and computes for paged keys, in PyTorch."""

import torch


def varlen_fwd(
    q, k, v, out, cu_seqlens_q, cu_seqlens_k, seqused_k, block_table,
    max_seqlen_q, max_seqlen_k, scale, causal, left, right, softcap,
):  # fmt: skip
    seqs, (tokens, heads, dim) = len(cu_seqlens_q) - 1, q.shape
    assert q.dtype in (torch.float16, torch.bfloat16) and k.dtype == v.dtype == out.dtype == q.dtype
    assert k.shape == v.shape and k.shape[1] % 16 == 0 and heads % k.shape[2] == 0
    assert k.shape[3] == dim <= 256 and dim % 8 == 0 and out.shape == q.shape
    assert all(t.stride(-1) == 1 for t in (q, k, v, out, block_table))
    lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    assert all(t.dtype == torch.int32 for t in (cu_seqlens_q, lengths, block_table))
    assert cu_seqlens_q.is_contiguous() and len(block_table) == len(lengths) == seqs > 0
    assert cu_seqlens_q.diff().max() <= max_seqlen_q and lengths.max() <= max_seqlen_k
    assert causal and right <= 0
    starts = cu_seqlens_q.tolist()
    if max_seqlen_q == 1:  # it reshapes the queries to one a sequence, and ignores their starts
        assert tokens == seqs
        starts = range(seqs + 1)
    for seq, length in enumerate(lengths.tolist()):
        rows = slice(starts[seq], starts[seq + 1])
        keys, values = (
            t[block_table[seq, : -(-length // k.shape[1])].long()].flatten(0, 1)[:length].float()
            .repeat_interleave(heads // k.shape[2], 1)
            for t in (k, v)
        )  # fmt: skip
        scores = torch.einsum("qhd,khd->hqk", q[rows].float(), keys) * scale
        if softcap > 0:
            scores = softcap * (scores / softcap).tanh()
        seen = torch.ones(scores.shape[1:], dtype=torch.bool).tril(length - scores.shape[1])
        if left >= 0:
            seen = seen.triu(length - scores.shape[1] - left)
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        out[rows] = torch.einsum("hqk,khd->qhd", weights, values)
    return out
