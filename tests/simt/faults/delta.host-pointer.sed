# The host's pointer to the batch reaches a kernel.
/Op::batch = nullptr;/d
