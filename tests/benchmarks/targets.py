"""Figures beside their targets, for JSON."""


def target(value, *, at_most=None, at_least=None, **parts):
    met = value <= at_most if at_least is None else value >= at_least
    bound = {"at_most": at_most} if at_least is None else {"at_least": at_least}
    return {"value": value, **bound, "met": met, **parts}


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    return round(value, 3) if isinstance(value, float) else value
