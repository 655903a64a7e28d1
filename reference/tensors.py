"""What the axes of a tensor mean, and attention's results. `Problem` describes the inputs."""

from typing import NamedTuple


class TensorSpec(NamedTuple):
    axes: tuple[str, ...]  # as messages name them
    gradient_of: str | None = None  # an input
    spare: float = 0  # what it holds for a sequence that only pads the batch

    @property
    def side(self) -> str | None:
        """This is "q" if it has a row for each query, "k" if for each key, and otherwise None."""
        return _SIDES.get(self.axes)


BY_QUERY = ("batch", "head", "row", "dim")
BY_KEY = ("batch", "KV head", "key", "dim")
BY_SCORE = ("batch", "head", "row", "key")  # it may be broadcast along any of these
BY_HEAD = ("head",)
QUERY_BLOCKS, KEY_BLOCKS = ((*axes[:3], "block") for axes in (BY_QUERY, BY_KEY))
_SIDES: dict[tuple[str, ...], str] = {
    **dict.fromkeys((BY_QUERY, BY_QUERY[:3], QUERY_BLOCKS), "q"),
    **dict.fromkeys((BY_KEY, KEY_BLOCKS), "k"),
}

RESULTS = {
    "out": TensorSpec(BY_QUERY),
    "lse": TensorSpec(BY_QUERY[:3]),  # the reference gives it a last axis of 1
    "dq": TensorSpec(BY_QUERY, "q"),
    "dk": TensorSpec(BY_KEY, "k"),
    "dv": TensorSpec(BY_KEY, "v"),
    "dbias": TensorSpec(BY_SCORE, "bias"),
    "dsink": TensorSpec(BY_HEAD, "sink_logits"),
    "max_logit": TensorSpec(BY_QUERY[:3]),
    # The cache after an append, as the numbers that it stands for. Only new keys are measured.
    "k_cache": TensorSpec(BY_KEY),
    "v_cache": TensorSpec(BY_KEY),
}
ROW_STATISTICS = ("lse", "max_logit")
GRADIENTS = {name: spec.gradient_of for name, spec in RESULTS.items() if spec.gradient_of}
GRADIENT_NAMES = {given: name for name, given in GRADIENTS.items()}
DIFFERENTIABLE = tuple(GRADIENT_NAMES)
