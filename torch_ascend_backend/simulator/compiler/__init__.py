"""Huawei's compiler, run with no device."""
