"""From a module to a VMFB, by IREE's compiler."""
