#include "request_id.h"

#include <ctype.h>
#include <inttypes.h>

#include "base/random.h"

/* VERSION-TRACE-PARENT-FLAGS, in lower-case hex. A later version may add to that. */
TraceParent trace_parent_parse(Span header) {
    static const char form[] = "xx-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-xxxxxxxxxxxxxxxx-xx";
    size_t length = strlen(form);
    bool is_sound = header.length >= length && !span_starts_with(header, "ff") &&
                    (header.length == length ||
                     (header.data[length] == '-' && !span_starts_with(header, "00")));
    for (size_t i = 0; is_sound && i < length; i++)
        is_sound = form[i] == '-' ? header.data[i] == '-'
                                  : header.data[i] && strchr("0123456789abcdef", header.data[i]);
    TraceParent parent = {0};
    if (is_sound) {
        memcpy(parent.trace_id, header.data + 3, sizeof parent.trace_id - 1);
        memcpy(parent.parent_id, header.data + 36, sizeof parent.parent_id - 1);
    }
    bool has_zero = !parent.trace_id[strspn(parent.trace_id, "0")] ||
                    !parent.parent_id[strspn(parent.parent_id, "0")];
    return has_zero ? (TraceParent){0} : parent;
}

RequestId request_id_choose(Span given, const TraceParent *parent) {
    RequestId id = {0};
    bool is_fit = given.length && given.length < sizeof id.text;
    for (size_t i = 0; is_fit && i < given.length; i++)
        is_fit = isgraph((unsigned char)given.data[i]) && !strchr("\"'\\<>`", given.data[i]);
    if (is_fit)
        memcpy(id.text, given.data, given.length);
    else if (*parent->trace_id) /* a trace has many requests */
        snprintf(id.text, sizeof id.text, "%s-%s", parent->trace_id, parent->parent_id);
    else
        snprintf(id.text, sizeof id.text, "%016" PRIx64 "%016" PRIx64, random_entropy(),
                 random_entropy());
    return id;
}
