"""The objects behind `tkw` and `tkl`. Private: import them from `wave_lang.kernel`."""
