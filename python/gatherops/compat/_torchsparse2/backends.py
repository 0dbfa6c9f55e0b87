"""gatherops in place of `torchsparse.backends`, whose settings change nothing here."""

__all__ = ["allow_fp16", "allow_tf32", "benchmark", "hash_rsv_ratio"]

allow_fp16, allow_tf32, benchmark, hash_rsv_ratio = True, False, False, 2
