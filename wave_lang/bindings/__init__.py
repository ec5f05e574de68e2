"""All contact with the bindings of IREE's compiler, which only export and custom operators need."""
