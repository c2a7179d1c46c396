"""The simulator's one exception."""


class SimulatorError(RuntimeError):
    """The simulator is not set up, or was asked for something that it cannot do."""
