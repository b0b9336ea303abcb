/* The bytes that a model writes -> reasoning, content and tool calls. Streamed and whole replies
 * both come through here, and any split of the bytes gives the same result. */
#pragma once

#include "chat/markup.h"
#include "pieces.h"

/* What it points to must outlive the ReplyParser. */
typedef struct {
    bool may_think;      /* a leading TAG_THINK opens reasoning */
    bool in_reasoning;   /* the prompt has opened it already */
    unsigned tag_tokens; /* as TagTokens.present: these tags count only from reply_feed_tag() */
    const CallMarkup *markup; /* the template's */
    const json_object *tools; /* as in value.h; with none, the markup of a call is content */
    bool one_call;            /* the reply ends where a second would begin */
    bool calls_enforced; /* by a constraint: only what it takes for a call is one, with no slips */
    bool content_enforced; /* it is one JSON value, whose strings may quote a call */
    /* It is as a regex made it: no blank comes before reasoning, and only the format's own after.
     */
    bool content_exact;
    bool calls_alone; /* words after a call only end the reply, and are dropped */
    const StopStrings *stops;
} ReplyRules;

typedef struct ReplyParser ReplyParser;

ReplyParser *reply_new(const ReplyRules *rules);
void reply_free(ReplyParser *reply);

/* Whether stop strings count in the bytes that come next, as they do at first. */
void reply_heed_stops(ReplyParser *reply, bool heeds);

/* Adds to `out` all that is now certain. False once the rules have ended the reply. */
bool reply_feed(ReplyParser *reply, Span bytes, Pieces *out);

/* The same, for a control tag's own token. */
bool reply_feed_tag(ReplyParser *reply, ControlTag tag, Pieces *out);

/* Adds the rest, and is false if the rules ended the reply. When the reply was `cut` short, an
 * unfinished call stays unfinished, so that no client can run it. */
bool reply_finish(ReplyParser *reply, bool cut, Pieces *out);

/* Whether any call was completed. */
bool reply_has_calls(const ReplyParser *reply);

/* Whether the next byte would be reasoning. */
bool reply_is_reasoning(const ReplyParser *reply);

typedef enum {
    PART_UNKNOWN,   /* it may yet prove to open reasoning */
    PART_REASONING, /* with its tags, and the newlines after it */
    PART_ANSWER,
} ReplySection;

/* Of the last byte that was fed. */
ReplySection reply_part(const ReplyParser *reply);

/* The stop string that ended the reply, or empty. */
Span reply_stop_string(const ReplyParser *reply);
