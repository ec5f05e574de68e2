"""The backend `iree_turbine`: each forward and backward graph is exported and run whole."""

from wave_lang._turbine.dynamo_backend import backend

__all__ = ["backend"]
