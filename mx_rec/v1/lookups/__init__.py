"""`sparse_lookup`, its gradients and updates, and the lowering that completes them."""
