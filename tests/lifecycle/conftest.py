from fixtures import make, stack, start, train

__all__ = ["make", "stack", "start", "train"]
