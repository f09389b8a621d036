"""Adagrad under Rec SDK's name for it. Every optimizer here takes addresses as well as variables."""

from mx_rec.optimizers.adagrad import create_hash_optimizer as create_hash_optimizer_by_address

__all__ = ["create_hash_optimizer_by_address"]
