"""Stand-ins for the modules of Huawei's plug-in, under the same last names. See `stand_ins`."""
