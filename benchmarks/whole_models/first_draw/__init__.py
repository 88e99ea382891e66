"""Model-written cases of one model run in two ways, with a planted fault or without one."""
