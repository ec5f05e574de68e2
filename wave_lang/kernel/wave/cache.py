"""The cache of compiled kernels."""

from wave_lang._jit.cache import get_cache_manager, is_cache_enabled, reset_cache_manager

__all__ = ["get_cache_manager", "is_cache_enabled", "reset_cache_manager"]
