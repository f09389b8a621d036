"""Stands in for Huawei's plug-in. It has the names and the defaults, and offloads nothing."""
