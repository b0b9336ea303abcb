/* A chat on its way through a template. Its JSON is its arena's. */
#pragma once

#include "../jinja/template.h"
#include "../tokens/encoder.h"
#include "chat/markup.h"
#include "image/processor.h"
#include "image/prompt.h"

/* reasoning_effort. Clients use one scale of words, and each template knows only some of them. */
typedef unsigned Efforts; /* a bit for each word of the scale, from "none" up to "max" */

/* Where the content of a message with calls must go, to be written before them. */
typedef enum { PREAMBLE_STAYS, PREAMBLE_APART, PREAMBLE_IN_REASONING } Preamble;

/* A template, what it can take and how it writes. */
typedef struct {
    const Template *compiled; /* NULL when the model has none */
    bool shows_user;          /* writes what the user says, as any real template does */
    bool writes_calls;        /* in any form */
    bool wants_null;          /* writes a message's calls only when its content is null */
    bool needs_parts;         /* reads content only as a list of parts */
    bool has_reasoning;
    bool system_as_user;      /* the first system message must begin the first user message */
    bool late_system_as_user; /* any other must be a user message */
    bool hides_late_system;   /* from the template's search for the user's last question */
    bool needs_user;          /* without one, the system message is refused or lost */
    bool drops_orphans;       /* results that follow no call */
    bool calls_in_content;    /* it ignores tool_calls, and its models write them as content */
    Preamble preamble;
    CallFormat call_format; /* none without a place for tools, or a form that the gateway reads */
    Efforts efforts;
} ChatTemplate;

/* What is done for a template that refuses a history. Each includes those before it. */
typedef enum {
    REPAIR_NONE,
    REPAIR_OPENING,     /* an empty user message opens the conversation */
    REPAIR_ALTERNATION, /* results without a call are the user's, and runs of one role are joined */
    REPAIR_TOOLS,       /* as tools_as_text */
} Repair;

typedef struct {
    PromptImages given; /* by their numbers */
    /* In the order of the messages. */
    int count;
    PromptImage items[MAX_IMAGES];
    IdList expansions[MAX_IMAGES]; /* the ids that take the placeholder's place, in the arena */
    int32_t placeholder;
} ChatImages;

typedef struct {
    Arena *arena;
    Encoder *encoder;
    const AddedFinder *tags; /* that templates search messages for */
    const ChatTemplate *template;
    json_object *messages;
    json_object *tools;           /* an array with something in it, or NULL */
    json_object *settings;        /* an object of the other variables */
    json_object *response_format; /* an object, or NULL */
    bool opens_reply;             /* add_generation_prompt */
    bool is_begun;                /* continue_final_message */
    bool tools_as_text;           /* a built-in prompt has them, and the template sees none */
    Repair repair;
    ChatImages *images; /* or NULL */
    size_t input_bytes; /* of the request, which the template's limits follow */
} Chat;

/* Messages: chat.c */

/* Whether the chat has a message at that place, of that role. */
bool message_is(const Chat *chat, size_t at, const char *role);

/* Empty when it is null. */
Text message_content(const Chat *chat, size_t at);

json_object *message_new(Arena *arena, const char *role, Text content);

/* A copy of that message, which may be changed further. */
json_object *message_with_content(const Chat *chat, size_t at, Text content);

/* Gives the chat a new list, with `message` in place of `replaced` others. */
void chat_splice(Chat *chat, size_t at, size_t replaced, json_object *message);

/* Rendering: chat.c */

/* Changes the chat within a template's limits on time and memory. */
bool chat_rewrite(Chat *chat, void (*change)(Run *, Chat *), Error *error);

bool chat_render(const Chat *chat, Text *out, Error *error);

/* The request's prompt, with the least repair up to `most` after which the template takes the chat.
 * That stays in the chat, and the error is the first. A chat that `is_begun` ends with its last
 * message's content, and a response_format adds an instruction. */
bool chat_render_request(Chat *chat, Repair most, Text *out, Error *error);

/* How many of the chat's messages come before that instruction. */
static inline size_t response_format_place(const Chat *chat) {
    return json_count(chat->messages) - chat->is_begun;
}

/* Fitting messages to the template: history.c. docs/reference/text.md lists the rules. */

/* Once for a request: rewrites its messages in place, and hides the tags that they spell. */
bool history_fit(Chat *chat, Error *error);

/* For each rendering: changes no list or message, but may give the chat others. */
void history_reshape(Run *run, Chat *chat);

/* Images: images.c */

/* Once for a request: makes text of each content that is a list of strings and image numbers. */
void images_mark(Run *run, Chat *chat);

bool message_has_image(const Chat *chat, size_t at);

/* For each rendering, last: gives the template such a content as parts. */
void images_as_parts(Run *run, Chat *chat);

/* Once, before chat_encode(): finds each image's ids, and adds the processor to its hash. */
bool images_expand(Chat *chat, const ImageProcessor *processor, Encoded *encoded, Error *error);

/* As encoder_encode(), with the images' ids. The text of the request itself must have a placeholder
 * for each image, and gives it its span. Any other may have just the first few. */
bool chat_encode(const Chat *chat, Text text, size_t most, bool is_request, IdList *out,
                 Error *error);

/* What invented chats tell of a template: probes.c */

#define SAMPLE_WORD "\u046E" /* real text is unlikely to begin with its first token */

/* An array of one tool. */
json_object *sample_tools(Arena *arena);

/* Fills in a template that is only compiled. `empty` is a chat of it without messages. Fails if
 * it renders no simple chat. */
bool template_probe(ChatTemplate *template, const Chat *empty, Text source, Error *error);

/* Replaces the chat's effort by the nearest that its template takes, unless it is off the scale. */
void effort_fit(Chat *chat);

/* What it tells of the text to come, for the workers */

/* The places in a prompt at which a later one is likely to part from it. Recurrent state can be
 * reused only from a snapshot, so these are where prefill takes them. `prompt` is the encoding
 * of `chat`. */
void snapshots_choose(const Chat *chat, const IdList *prompt, Encoded *encoded);

/* The text that a template's tool-call syntax forces: the ids of a call to each of a request's
 * tools, less the arguments' values. Decode drafts from them. As many as fit are given. The
 * chat's messages don't matter. `memo` is for one template and its settings. */
void phrases_find(const Chat *chat, const VocabularyInfo *info, Memo *memo, Encoded *encoded);
