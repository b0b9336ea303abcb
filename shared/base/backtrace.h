/* The calling thread's stack, as text. */
#pragma once

typedef void FrameHandler(void *context, const char *frame);

/* Once it has been prepared, a walk calls no malloc(), and so can be made in a signal handler. */
void backtrace_prepare(void);
void backtrace_walk(FrameHandler *handler, void *context);
