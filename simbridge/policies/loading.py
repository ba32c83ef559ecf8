from simbridge.policies.names import PolicyLike, name_of

__all__ = ["PolicyLike", "name_of"]
