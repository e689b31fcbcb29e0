"""FLOPs that say which attention convention they follow, for the client to label the run with."""


class CausalFlops(int):
    __slots__ = ()
    attention = "causal"


class FullFlops(int):
    __slots__ = ()
    attention = "full"
