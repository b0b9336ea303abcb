/* The least that a fiber needs. swapcontext would make a system call at every switch. */
#pragma once

/* Saves the registers on this stack and its top in `from`, and resumes the stack at `to`. */
extern "C" void simt_switch(void **from, void *to);

namespace simt {

/* Makes a stack that resumes by calling `entry`, which must not return. `top` is 16-aligned. */
void *new_fiber(char *top, void (*entry)());

} // namespace simt
