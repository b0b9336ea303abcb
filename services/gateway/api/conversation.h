/* A chat's history and tools, whichever dialect they came in. A dialect adds them in the order that
 * they were sent. The rules that hold for all are in conversation.c and content.c. */
#pragma once

#include "fields.h"

/* As compact JSON: each one, and all those that are enforced. */
enum { MAX_SCHEMA_BYTES = 1 << 20 };

typedef enum { CHAT_SYSTEM, CHAT_DEVELOPER, CHAT_USER, CHAT_ASSISTANT, CHAT_TOOL } ChatRole;

/* The Spans of these are borrowed from the body, and may be empty. */
typedef struct {
    ChatRole role;
    Buffer text;
    IdList images; /* for each: the offset in the text where it stands, and its number */
    Span name;

    /* An assistant's */
    Buffer reasoning;
    bool has_reasoning; /* even if empty, which tells a template not to look for any in the text */
    size_t first_call, calls;

    /* A tool's */
    Span call_id;
    bool is_paired;
} ChatMessage;

typedef struct {
    Span id;
    Buffer name;
    Buffer arguments; /* JSON: whatever value the client sent */
    const ChatMessage *result;
    size_t next_alike; /* the next call of its turn with the same id, or else 0 */
} ChatCall;

/* A part that the model can't read. */
typedef struct {
    const char *kind; /* such as "an image"; NULL for none */
    Field place;
} Medium;

typedef struct {
    const Capabilities *model;
    RequestImages *images; /* the request's */

    ChatMessage *messages;
    ChatCall *calls;
    size_t count, call_count;
    Medium medium;  /* the first in the newest user message */
    bool continues; /* the last message is the beginning of the reply */
    bool may_be_cut;
    Buffer marks; /* if so, a MessageMark for each message that is written */

    json_object *tools;     /* all that may be called, in the form of Chat Completions */
    json_object *listed;    /* those of them that head the prompt */
    json_object *functions; /* name -> a tool's "function" */
    json_object *unseen;    /* the same, for those that the model has not been shown yet */
} Conversation;

Conversation conversation_new(const Capabilities *model, RequestImages *images);
void conversation_free(Conversation *conversation);

/* History. A message that is returned stays where it is until the next is added. */

/* False if the field names none. */
bool chat_role_of(Field field, ChatRole *role);

ChatMessage *conversation_add(Conversation *conversation, ChatRole role, Span text);

/* NULL unless the last message has that role. */
ChatMessage *conversation_last(const Conversation *conversation, ChatRole role);

/* The last message if it is an assistant's, or else a new one. Calls are added to it. */
ChatMessage *conversation_turn(Conversation *conversation);
void conversation_add_call(Conversation *conversation, Span id, Span name, json_object *arguments);

/* A custom tool takes one text, which the model writes as this parameter of a function. */
#define CUSTOM_PARAMETER "input"
void conversation_add_custom_call(Conversation *conversation, Span id, Span name,
                                  json_object *input);

/* Puts a system message after those that open the conversation. */
void conversation_instruct(Conversation *conversation, const char *text);

/* Tools */

typedef struct {
    Span name, description;
    Field parameters;
    json_object *as_sent; /* borrowed: a tool of Chat Completions, which is shown as it is */
    /* Left out of the prompt's head, so that loading it later costs only the tokens from there. */
    bool deferred;
} ToolOutline;

/* The model knows one flat list of functions, so a tool in a namespace is named "namespace.name".
 * Each appends that. */
void tool_add_name(Span space, Span name, Buffer *out);
void tool_read_name(Field item, Buffer *out); /* of a past call, or a choice of tool */

/* `source` has the tool's "name" and "strict". Of several tools of one name, the first counts. */
void conversation_add_tool(Conversation *conversation, Field source, const ToolOutline *tool);

/* Appends a deferred tool's definition, or just its name if the model has seen it. */
void conversation_reveal_tool(Conversation *conversation, const char *name, Buffer *text);

/* Appends the members "messages" and, if wanted, "tools" of an Encode message. Once only. */
void conversation_write(Conversation *conversation, bool with_tools, Buffer *out);

/* A message's content, as a string or as the parts of any dialect, becomes text and images. A
 * client resends its history, so one refusal would end the conversation: whatever has a plain
 * meaning is served. */

/* What has been read so far. Set the first two members and zero the rest. */
typedef struct {
    Conversation *conversation;
    ChatRole role;
    Buffer text, thought;
    IdList images; /* as in ChatMessage */
    Medium medium; /* the first */
} ChatContent;

static inline bool content_is_empty(const ChatContent *content) {
    return !content->text.length && !content->images.count;
}

/* A string, a part, a list of parts or null. A tool's may be any other data too. */
void content_read(ChatContent *content, Field field);
void content_read_part(ChatContent *content, Field part);

/* A part, or a string of base64. One that the model can't be shown leaves a note. */
void content_read_image(ChatContent *content, Field part);

/* A fault for the newest user message's first part that the model can't be shown, if any. */
void conversation_refuse_medium(const Conversation *conversation);

/* Reasoning: a string, or blocks that hold one. What is signed or encrypted is lost. */
void content_add_thought(ChatContent *content, json_object *value);

/* Adds it to the conversation as a message of its own. */
ChatMessage *content_add_message(const ChatContent *content);

/* Adds it to the assistant's last message, if that is the last of all. */
void content_add_to_turn(const ChatContent *content);

void content_free(ChatContent *content);

/* Claude Code opens its system prompt with a line that changes from one request to the next. */
Span without_billing_line(Span text);

/* Images: images.c */

/* Gives the image's number, or -1 after a fault. */
int images_add(RequestImages *images, Field part);

/* A worker keeps embeddings by their hash, and tenants may no more share those than their KV. */
void images_add_salt(RequestImages *images, Span salt);
