/* The id that follows a request through the logs and the profile. */
#pragma once

#include "../reply/text.h"
#include "base/log.h"

/* From the W3C's `traceparent` header. */
typedef struct {
    char trace_id[32 + 1], parent_id[16 + 1]; /* empty if that is absent or malformed */
} TraceParent;

TraceParent trace_parent_parse(Span header);

/* The one that the client gave, if it is fit to be one; else its trace's, or a random one. */
RequestId request_id_choose(Span given, const TraceParent *parent);
