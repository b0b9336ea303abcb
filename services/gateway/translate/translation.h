/* Another dialect's body, rewritten step by step as that of a chat and then read as one. So there
 * is one set of rules for histories, sampling and limits. */
#pragma once

#include "../fields.h"

typedef struct {
    const Field *body; /* the client's */
    json_object *chat, *messages;
    json_object *origins; /* a path in `chat` -> the client's path */

    json_object *tools;    /* all that may be called */
    json_object *listed;   /* those of them that head the prompt */
    json_object *unlisted; /* name -> a tool that the model has not seen yet, else null */

    /* The assistant's turn that is being gathered, and then the results of its calls. */
    bool in_turn;
    Buffer reasoning, text;
    json_object *calls;
    json_object *places;  /* a call's id -> its place in `calls` */
    json_object *results; /* by place, with gaps */
    Buffer asides;
} Translation;

/* Starts with the fields that every dialect spells alike, such as "temperature". */
Translation translation_new(const Field *body);
void translation_free(Translation *translation);

/* Reads the chat into a zeroed Request. A fault names the client's own field. */
bool translation_read(Translation *translation, const Capabilities *model, Request *request);

/* Settings. `key` is the chat's, and `value` is taken. */

void translation_set(Translation *translation, const char *key, json_object *value,
                     const Field *origin);
void translation_copy(Translation *translation, const char *key, const Field *field);
void translation_set_choice(Translation *translation, json_object *value, const Field *origin);
void translation_set_schema(Translation *translation, const Field *format); /* has a "schema" */

/* A variable of the template, unless the client's chat_template_kwargs has it. */
void translation_set_flag(Translation *translation, const char *key, bool value);

/* Tools */

typedef struct {
    Span name, description;
    json_object *parameters; /* borrowed; NULL for none */
    const char *parameters_key;
    /* Left out of the prompt's head, so that loading it later costs only the tokens from there. */
    bool deferred;
} ToolOutline;

/* False, and nothing is done, if the name is taken. */
bool translation_add_tool(Translation *translation, const Field *origin, const ToolOutline *tool);

/* Appends a deferred tool's definition, or just its name if the model has seen it. */
void translation_reveal_tool(Translation *translation, const char *name, Buffer *text);

/* {"type": "function", "function": {"name": name}}, the outline of a tool, a call and a choice. */
json_object *translation_function(Span name);

/* History, in the order that it was sent. What the assistant did in a row becomes one message. */

void translation_add_message(Translation *translation, const char *role, Span text);
void translation_add_reasoning(Translation *translation, Span text);
void translation_add_text(Translation *translation, Span text);
void translation_add_call(Translation *translation, Span id, Span name, json_object *arguments);

/* Templates pair results with calls by position, so they are put in the order of the calls. */
void translation_add_result(Translation *translation, Span id, Span text);

/* Text that a client's harness sends along with results. It joins the last of them, as a user's
 * message there would make the template drop the turn's reasoning and so rewrite the prefix. False
 * if no result comes just before. */
bool translation_add_aside(Translation *translation, Span text);
