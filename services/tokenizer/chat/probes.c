/* What a chat template can take and how it writes, learned by rendering invented chats. */
#include <stdio.h>
#include <strings.h>

#include "chat.h"

/* Invented messages */

#define SAMPLE_FUNCTION "sample_function"
#define SAMPLE_ARGUMENT "sample_argument"
#define CALLS                                                                                      \
    "'tool_calls': [{'id': 'sample123', 'type': 'function', 'function': {'name': "                 \
    "'" SAMPLE_FUNCTION "', 'arguments': {'" SAMPLE_ARGUMENT "': '1'}}}]"

static json_object *sample_message(Arena *arena, char letter) {
    static const struct {
        const char *role, *content, *more;
    } samples[] = {
        ['s'] = {"system", SAMPLE_WORD "s", ""},
        ['u'] = {"user", SAMPLE_WORD "u", ""},
        ['a'] = {"assistant", SAMPLE_WORD "a", ""},
        ['t'] = {"tool", SAMPLE_WORD "t", "'tool_call_id': 'sample123'"},
        ['c'] = {"assistant", SAMPLE_WORD "c", CALLS},
        ['r'] = {"assistant", SAMPLE_WORD "r", CALLS ", 'reasoning_content': '" SAMPLE_WORD "'"},
        ['n'] = {"assistant", "", "'content': null, " CALLS},
    };
    json_object *message =
        message_new(arena, samples[(int)letter].role, text_of(samples[(int)letter].content));
    json_set_all(message, arena_json(arena, "{%s}", samples[(int)letter].more));
    return message;
}

/* The chat with its first `kept` messages, then one for each letter of `script`, whose content is
 * SAMPLE_WORD and that letter:
 *
 *     s  system    u  user    a  assistant    t  a tool's result
 *     c  a call    r  a call after reasoning  n  a call with null for content
 */
static Chat chat_continued(const Chat *chat, size_t kept, const char *script) {
    Chat continued = *chat;
    continued.messages = arena_json(chat->arena, "[]");
    for (size_t i = 0; i < kept + strlen(script); i++)
        json_append(continued.messages, i < kept ? json_item(chat->messages, i)
                                                 : sample_message(chat->arena, script[i - kept]));
    return continued;
}

json_object *sample_tools(Arena *arena) {
    return arena_json(arena,
                      "[{'type': 'function', 'function': {'name': '" SAMPLE_FUNCTION "', "
                      "'description': 'A sample.', 'parameters': {'type': 'object', "
                      "'properties': {'" SAMPLE_ARGUMENT "': {'type': 'string', "
                      "'description': 'A sample.'}}, 'required': ['" SAMPLE_ARGUMENT "']}}}]");
}

/* Reasoning effort */

static const char *const scale[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};
enum { LEVELS = COUNT_OF(scale), LOW = 2, MEDIUM, HIGH };

static bool render_with(const Chat *empty, const char *effort, Text *out) {
    Chat chat = chat_continued(empty, 0, "su");
    chat.settings = arena_object(chat.arena, chat.settings);
    json_object_object_add(chat.settings, "enable_thinking", json_object_new_boolean(true));
    json_set(chat.settings, "reasoning_effort", text_to_json(chat.arena, text_of(effort)));
    return chat_render(&chat, out, &(Error){0});
}

static bool is_quoted_in(Text source, const char *word) {
    char quoted[2][16];
    snprintf(quoted[0], sizeof quoted[0], "'%s'", word);
    snprintf(quoted[1], sizeof quoted[1], "\"%s\"", word);
    return text_has(source, quoted[0]) || text_has(source, quoted[1]);
}

/* None if the template reads no effort. Some raise no error for a word that they don't know, and
 * fall back on one effort. That is the one that their source names, or else medium. */
static Efforts efforts_probe(const Chat *empty, Text source) {
    Text fallback, text;
    bool falls_back = render_with(empty, SAMPLE_WORD, &fallback);
    Efforts distinct = 0, as_fallback = 0, named = 0;
    for (unsigned level = 0; level < LEVELS; level++) {
        if (render_with(empty, scale[level], &text))
            *(falls_back && text_equal(text, fallback) ? &as_fallback : &distinct) |= 1u << level;
        named |= (unsigned)is_quoted_in(source, scale[level]) << level;
    }
    return distinct ? distinct | (as_fallback & (as_fallback & named ? named : 1u << MEDIUM)) : 0;
}

/* Of two as near, the higher: more thought costs time, and less may cost the answer. */
void effort_fit(Chat *chat) {
    /* gpt-oss always reasons, so thinking that is turned off means the least. */
    if (chat->template->call_format == CALL_FORMAT_HARMONY &&
        !json_member(chat->settings, "reasoning_effort")) {
        json_object_object_del(chat->settings, "reasoning_effort");
        if (!json_flag(chat->settings, "enable_thinking", true))
            json_put_text(chat->settings, "reasoning_effort", scale[LOW]);
    }
    int asked = 0, nearest = -1;
    while (asked < LEVELS &&
           strcasecmp(json_text(chat->settings, "reasoning_effort", ""), scale[asked]) != 0)
        asked++;
    for (int level = 0; asked < LEVELS && level < LEVELS; level++)
        if (chat->template->efforts >> level & 1 &&
            (nearest < 0 || abs(level - asked) <= abs(nearest - asked)))
            nearest = level;
    if (nearest >= 0)
        json_set(chat->settings, "reasoning_effort",
                 text_to_json(chat->arena, text_of(scale[nearest])));
}

/* Roles, calls and reasoning */

/* The rendering of an invented chat, from the first `marker` on. Empty if the marker is not
 * there or the template refuses the chat. */
static Text written_after(const Chat *chat, const char *script, const char *marker) {
    Chat sample = chat_continued(chat, 0, script);
    Text text;
    if (!chat_render(&sample, &text, &(Error){0}))
        return text_of("");
    return text_slice(text, text_until(text, marker, 0), text.length);
}

/* Whether the prompt so far stays as it is when a system message follows a tool's result. */
static bool keeps_prefix(Chat chat) {
    Text later = written_after(&chat, "urts", SAMPLE_WORD "u");
    chat.opens_reply = false;
    return text_has(later, SAMPLE_WORD "s") &&
           text_starts_with(later, written_after(&chat, "urt", SAMPLE_WORD "u"));
}

/* A format whose tags the vocabulary lacks can't be told from text. */
static bool has_tags(const Chat *chat, CallFormat format) {
    const CallMarkup *markup = &call_markups[format];
    for (ControlTag tag = TAG_CALL; markup->has_own_tags && tag < TAG_COUNT; tag++)
        if (markup->tags[tag] &&
            vocabulary_find_added(&chat->encoder->vocabulary, text_of(markup->tags[tag])) < 0)
            return false;
    return true;
}

/* `call` is what the template wrote of a call and its result. Granite 3's asks for calls in its
 * format, and writes none itself. */
static void probe_format(ChatTemplate *template, const Chat *with_tools, Text call, Text source) {
    if (!written_after(with_tools, "u", SAMPLE_FUNCTION).length)
        return;
    CallFormat format =
        call_format_detect(call.bytes, call.length, SAMPLE_FUNCTION, SAMPLE_ARGUMENT);
    if (!template->writes_calls && written_after(with_tools, "uct", SAMPLE_WORD "t").length &&
        text_has(source, call_markups[CALL_FORMAT_GRANITE].tags[TAG_CALL]))
        format = CALL_FORMAT_GRANITE;
    if (format == CALL_FORMAT_NONE || !has_tags(with_tools, format))
        return;
    template->call_format = format;
    template->calls_in_content = !template->writes_calls;
    template->writes_calls = true;
    template->has_reasoning |= call_markups[format].thinks_anywhere;
    Text orphan = written_after(with_tools, "ut", SAMPLE_WORD "u");
    template->drops_orphans = orphan.length && !text_has(orphan, SAMPLE_WORD "t");

    /* gpt-oss's has one place for both. Gemma 4's writes content after the results, and so ends the
     * turn. Its later versions let an earlier message run on into the calls. */
    if (format == CALL_FORMAT_HARMONY) {
        template->preamble = PREAMBLE_IN_REASONING;
    } else if (format == CALL_FORMAT_GEMMA &&
               text_has(written_after(with_tools, "uct", SAMPLE_WORD "t"), SAMPLE_WORD "c")) {
        Text after = written_after(with_tools, "uant", SAMPLE_WORD "a");
        bool runs_on =
            text_until(after, call_markups[format].tags[TAG_CALL], 0) == strlen(SAMPLE_WORD "a");
        template->preamble = runs_on ? PREAMBLE_APART : PREAMBLE_IN_REASONING;
    }
}

bool template_probe(ChatTemplate *template, const Chat *empty, Text source, Error *error) {
    Chat with_system = chat_continued(empty, 0, "su"), plain = chat_continued(empty, 0, "u");
    /* SmolVLM's template, as first published, takes a string for a list of parts. */
    template->needs_parts = !written_after(empty, "u", SAMPLE_WORD "u").length;
    template->needs_parts &= written_after(empty, "u", SAMPLE_WORD "u").length > 0;
    Text text;
    if (!chat_render(&with_system, &text, error) && !chat_render(&plain, &text, error))
        return error_wrap(error, "a chat of one user message fails");

    Chat with_tools = *empty;
    with_tools.tools = sample_tools(empty->arena);
    Text call = written_after(&with_tools, "uct", SAMPLE_WORD "u");
    bool needs_null = !text_has(call, SAMPLE_FUNCTION);
    if (needs_null)
        call = written_after(&with_tools, "unt", SAMPLE_WORD "u");
    bool takes_system = written_after(empty, "su", SAMPLE_WORD "s").length;
    ChatTemplate found = {
        .compiled = template->compiled,
        .shows_user = text_has(text, SAMPLE_WORD "u"),
        .needs_parts = template->needs_parts,
        .writes_calls = text_has(call, SAMPLE_FUNCTION),
        .wants_null = needs_null && text_has(call, SAMPLE_FUNCTION),
        .has_reasoning = text_has(source, THINK_OPENER) || text_has(source, THINK_CLOSER),
        .system_as_user = !takes_system,
        .needs_user = takes_system && !written_after(empty, "s", SAMPLE_WORD "s").length,
        .late_system_as_user =
            !text_has(written_after(empty, "uasu", SAMPLE_WORD "a"), SAMPLE_WORD "s"),
    };
    probe_format(&found, &with_tools, call, source);

    *template = found; /* so from here on, chats are reshaped for it */
    if (template->late_system_as_user && !keeps_prefix(with_tools)) {
        template->hides_late_system = true;
        template->hides_late_system = keeps_prefix(with_tools);
    }
    template->efforts = efforts_probe(empty, source);
    if (template->call_format == CALL_FORMAT_HARMONY) /* it repeats any word, but knows three */
        template->efforts &= 1u << LOW | 1u << MEDIUM | 1u << HIGH;
    return true;
}

/* What the template tells of the text to come. Nothing here knows what any template writes. */

/* The ids of the chat_continued(); none if the template refuses it. The caller frees them. */
static IdList encode_continued(const Chat *chat, size_t kept, const char *script) {
    Chat continued = chat_continued(chat, kept, script);
    IdList ids = {0};
    Text text;
    if (!chat_render(&continued, &text, &(Error){0}) ||
        !chat_encode(chat, text, SIZE_MAX, false, &ids, &(Error){0}))
        ids.count = 0;
    return ids;
}

/* Snapshots. Each place is found by rendering a likely later prompt, with this request's own
 * settings, and comparing ids. */

static size_t shared_ids(const IdList *a, const IdList *b) {
    size_t shared = 0;
    while (shared < MIN(a->count, b->count) && a->ids[shared] == b->ids[shared])
        shared++;
    return shared;
}

/* How many leading ids `prompt` has in common with that continuation of the chat. */
static size_t shared_with(const IdList *prompt, const Chat *chat, size_t kept, const char *script) {
    AUTO(ids_free) IdList later = encode_continued(chat, kept, script);
    return shared_ids(prompt, &later);
}

/* How many ids at a prompt's end change once a tool call and its result follow, whether or not the
 * client sends the reasoning back. That depends only on how the reply is opened, after a question
 * or after a result, so a short chat tells it, and the real history need not be rendered again. */
static size_t changed_by_next_call(Chat chat) {
    bool in_loop = message_is(&chat, json_count(chat.messages) - 1, "tool");
    chat.tools = NULL;
    AUTO(ids_free) IdList prompt = encode_continued(&chat, 0, in_loop ? "uct" : "u");
    size_t plain = shared_with(&prompt, &chat, 0, in_loop ? "uctct" : "uct");
    size_t reasoned = shared_with(&prompt, &chat, 0, in_loop ? "uctrt" : "urt");
    return plain && reasoned ? prompt.count - MIN(plain, reasoned) : 0;
}

/* Keeps them ascending and distinct, and leaves prefill at least one token. */
static void add_position(Encoded *encoded, size_t prompt_length, size_t wanted) {
    int32_t position = (int32_t)MIN(wanted, prompt_length - 1), *all = encoded->snapshot_positions;
    size_t at = 0, count = encoded->snapshot_positions_count;
    while (at < count && all[at] < position)
        at++;
    if (!position || (at < count && all[at] == position))
        return;
    memmove(all + at + 1, all + at, (count - at) * sizeof *all);
    all[at] = position;
    encoded->snapshot_positions_count++;
}

void snapshots_choose(const Chat *chat, const IdList *prompt, Encoded *encoded) {
    size_t length = prompt->count, count = json_count(chat->messages);
    if (!length)
        return;
    bool has_system = message_is(chat, 0, "system");

    /* Another conversation with the same system message and tools. */
    if (has_system || chat->tools)
        add_position(encoded, length, shared_with(prompt, chat, has_system, "u"));

    /* The user's next message, at which a template may drop the reasoning since the last. */
    size_t through_user = count;
    while (through_user && !message_is(chat, through_user - 1, "user"))
        through_user--;
    if (through_user)
        add_position(encoded, length, shared_with(prompt, chat, through_user, "au"));

    /* A closing system message, which clients replace on each turn. */
    size_t before_system = count;
    while (message_is(chat, before_system - 1, "system"))
        before_system--;
    if (before_system && before_system < count)
        add_position(encoded, length, shared_with(prompt, chat, before_system, "ct"));

    /* Any next turn, whose history lacks the instruction; else the next turn of a tool loop. */
    if (chat->response_format) {
        size_t place = response_format_place(chat);
        bool has_replied = message_is(chat, place - 1, "assistant");
        add_position(encoded, length, shared_with(prompt, chat, place, has_replied ? "u" : "ct"));
    } else if (chat->tools || through_user < count) {
        add_position(encoded, length, length - MIN(changed_by_next_call(*chat), length));
    }

    /* Another question about the same picture. */
    const ChatImages *images = chat->images;
    if (images && message_has_image(chat, count - 1) && through_user == count &&
        encoded->snapshot_positions_count < COUNT_OF(encoded->snapshot_positions))
        add_position(encoded, length, (size_t)images->items[images->count - 1].end);
}

/* Phrases. A call is rendered with a placeholder for each value, and cut at the placeholders. */

enum { MAX_TOOLS = 128, MAX_PARAMETERS = 32, PHRASE_END = -1 };

/* A number, so that it can stand both for strings and for values that are written bare. */
#define PLACEHOLDER "918273645"

/* A call's `function`, with a placeholder for each of its arguments. */
static json_object *describe_call(Arena *arena, json_object *function, bool with_optional) {
    json_object *schema = json_member(function, "parameters"), *call = arena_object(arena, NULL);
    json_object *properties = json_member(schema, "properties"),
                *required = json_member(schema, "required");
    json_set(call, "name", json_member(function, "name"));
    json_object *arguments = json_put_object(call, "arguments");
    if (!json_member_count(properties))
        return call;
    size_t seen = 0;
    json_object_object_foreach(properties, key, property) {
        if (++seen > MAX_PARAMETERS)
            break;
        bool is_wanted = with_optional,
             is_bare = strcmp(json_text(property, "type", "string"), "string") != 0;
        for (size_t i = 0; !is_wanted && i < json_count(required); i++)
            is_wanted = json_is(json_item(required, i), key);
        if (is_wanted)
            json_object_object_add(arguments, key,
                                   is_bare ? json_tokener_parse(PLACEHOLDER)
                                           : json_object_new_string(PLACEHOLDER));
    }
    return call;
}

/* Each tool's shortest call, then its longest. */
static json_object *describe_calls(const Chat *chat) {
    json_object *calls = arena_json(chat->arena, "[]");
    for (int with_optional = 0; with_optional < 2; with_optional++)
        for (size_t i = 0; i < MIN(json_count(chat->tools), MAX_TOOLS); i++) {
            json_object *function = json_member(json_item(chat->tools, i), "function");
            if (json_typed(function, "name", json_type_string))
                json_append(calls, describe_call(chat->arena, function, with_optional));
        }
    return calls;
}

/* A user's message, and the call in answer. */
static bool render_call(const Chat *chat, json_object *call, Text *out) {
    Chat sample = chat_continued(chat, 0, "un");
    json_object *message = json_item(sample.messages, 1);
    json_set(json_item(json_member(message, "tool_calls"), 0), "function", call);
    json_put_text(message, "content", chat->template->wants_null ? NULL : "");
    sample.opens_reply = false;
    return chat_render(&sample, out, &(Error){0});
}

static bool has_phrase(const IdList *phrases, const int32_t *ids, size_t count) {
    for (size_t start = 0, at = 0; at < phrases->count; at++) {
        if (phrases->ids[at] != PHRASE_END)
            continue;
        if (at - start == count && memcmp(phrases->ids + start, ids, count * sizeof *ids) == 0)
            return true;
        start = at + 1;
    }
    return false;
}

static bool is_stop(const VocabularyInfo *info, int32_t id) {
    for (size_t i = 0; i < info->stop_tokens_count; i++)
        if (info->stop_tokens[i] == id)
            return true;
    return false;
}

/* Leaves out the ids that `text` shares with `prompt`, and those after a stop token. */
static void add_phrase(Encoder *encoder, const VocabularyInfo *info, Text text,
                       const IdList *prompt, IdList *phrases) {
    AUTO(ids_free) IdList piece = {0};
    if (!encoder_encode(encoder, text, SIZE_MAX, &piece, &(Error){0}))
        return;
    size_t start = shared_ids(&piece, prompt), end = start;
    while (end < piece.count && !is_stop(info, piece.ids[end++]))
        continue;
    size_t count = end - start;
    if (count > 1 && phrases->count + count < pb_arraysize(Encoded, phrases) &&
        !has_phrase(phrases, piece.ids + start, count)) {
        ids_add(phrases, piece.ids + start, count);
        ids_push(phrases, PHRASE_END);
    }
}

static void derive(Chat chat, const VocabularyInfo *info, json_object *calls, IdList *phrases) {
    chat.tools = sample_tools(chat.arena); /* quicker to render than the real ones */
    chat.opens_reply = true;
    AUTO(ids_free) IdList prompt = encode_continued(&chat, 0, "u");
    for (size_t i = 0; prompt.count && i < json_count(calls); i++) {
        Text text;
        if (!render_call(&chat, json_item(calls, i), &text))
            continue;
        for (size_t start = 0, end; start < text.length; start = end + strlen(PLACEHOLDER)) {
            end = text_until(text, PLACEHOLDER, start);
            add_phrase(chat.encoder, info, text_slice(text, start, end),
                       start ? &(IdList){0} : &prompt, phrases);
        }
    }
}

void phrases_find(const Chat *chat, const VocabularyInfo *info, Memo *memo, Encoded *encoded) {
    json_object *calls = describe_calls(chat);
    Text key = text_of(json_object_to_json_string(calls));
    AUTO(ids_free) IdList phrases = {0};
    if (json_count(calls) && !memo_recall(memo, key, &phrases)) {
        derive(*chat, info, calls, &phrases);
        memo_store(memo, key, phrases.ids, phrases.count);
    }
    for (size_t i = 0; i < phrases.count; i++)
        encoded->phrases[encoded->phrases_count++] = phrases.ids[i];
}
