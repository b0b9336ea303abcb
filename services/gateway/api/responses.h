/* What the reader of Responses shares with its writer, and the input of a custom tool, taken from
 * the arguments that the model writes. */
#pragma once

#include "reading.h"

/* In the arguments of the function that stands for a custom tool. Zeroed at the start of a call. */
typedef struct {
    size_t read;
    bool stopped;
} InputCursor;

/* A Response's state. */
typedef struct {
    char id[40];
    StoredResponse *stored; /* NULL unless it is to be */
    json_object *toolbox;
    Buffer settings; /* the members that repeat the request */
    int events;      /* sent so far */

    /* Of a custom tool's call that is being streamed. */
    InputCursor cursor;
    size_t input_sent;
} ResponsesState;

/* Appends what has become certain of the input since the last time, given all the arguments so far.
 */
void custom_input_advance(InputCursor *cursor, Span arguments, Buffer *input);

/* Appends the input of a finished call. */
void custom_input_of(Span arguments, Buffer *input);
