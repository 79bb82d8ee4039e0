"""`warpwave bench attention`: both passes beside cuDNN and FlashAttention-2, and the targets for an H100."""
