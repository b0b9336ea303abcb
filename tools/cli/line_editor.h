/* Messages typed at a terminal, with line editing and history, through libedit. The history is kept
 * in memory only, since it is what a person has told a model. */
#pragma once

#include <signal.h>

#include "base/buffer.h"

typedef struct LineEditor LineEditor;

/* It reads standard input, and draws on standard error. Ctrl-C must set *interrupted. */
LineEditor *line_editor_new(volatile sig_atomic_t *interrupted);
void line_editor_free(LineEditor *editor);

/* Replaces `text` with a line, or with all the lines of a paste. Ctrl-C drops what has been typed,
 * which leaves it empty. False at Ctrl-D, and at Ctrl-C with nothing typed. */
bool line_editor_read(LineEditor *editor, Buffer *text);
