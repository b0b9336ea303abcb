/* Reasoning, free text and the wrapping of calls. Tags count where the reply parser takes them. */

#include "base/memory.h"
#include "grammar/frame.h"

enum {
    FRESH = 1 << 0, /* nothing but blanks so far, so <think> would open reasoning */
    REASONING = 1 << 1,
    LINE_START = 1 << 2,
    AFTER_BLANK = 1 << 3, /* in reasoning */
    /* Each of these two lasts through blanks. */
    AFTER_CALL = 1 << 4,
    AFTER_OPENER = 1 << 5, /* in reasoning a <tool_call>; in an answer, one that is only spelled */
    HAS_CALL = 1 << 6,     /* reasoning in which one has begun */
    LABEL = 1 << 7,        /* in before_reasoning */
};

enum { MAX_LEADING_BLANKS = 64, MAX_LEADING_NEWLINES = 2 };

/* What prose is watched for as bytes: the first four tags where they have no token, and these. */
enum { BARE_FUNCTION = TAG_END_CALL + 1, END_FUNCTION, SPELLED_CALL, WATCHED_COUNT };

static const char *watched_text(const CallMarkup *markup, unsigned watched) {
    if (watched == SPELLED_CALL)
        return markup->spelled_call ? markup->spelled_call : markup->tags[TAG_CALL];
    return watched == BARE_FUNCTION  ? XML_FUNCTION
           : watched == END_FUNCTION ? XML_END_FUNCTION
                                     : markup->tags[watched];
}

static bool is_blank(int symbol) {
    return symbol == ' ' || symbol == '\t' || symbol == '\r' || symbol == '\n';
}

static Frame frame_of(FrameKind kind, unsigned flags) {
    return (Frame){.kind = kind, .blanks = NO_BLANKS, .flags = (uint8_t)flags};
}

/* Whether the reply is messages whose headers must be held to the grammar. */
static bool enforces_headers(const Grammar *grammar) {
    return grammar->markup->tags[TAG_MESSAGE] &&
           (grammar_has_format(grammar) || grammar->tools.count);
}

static Frame answer_frame(const Grammar *grammar, unsigned flags) {
    Frame frame =
        frame_of(grammar_allows_text(grammar) ? FRAME_PROSE : FRAME_LEAD, flags | LINE_START);
    frame.rule = flags & FRESH ? grammar->first_text : grammar->text;
    return frame;
}

static Frame reasoning_frame(const Grammar *grammar) {
    return frame_of(FRAME_PROSE,
                    *grammar->markup->before_reasoning ? REASONING | LABEL : REASONING);
}

static Frame after_reasoning(Machine *machine) {
    const Grammar *grammar = machine->grammar;
    Frame next = enforces_headers(grammar) ? frame_of(FRAME_HEADER, 0) : answer_frame(grammar, 0);
    return enforces_headers(grammar) || grammar->text
               ? frame_before(machine, grammar->markup->after_reasoning, next)
               : next;
}

Frame turn_start(const Grammar *grammar) {
    if (grammar->in_reasoning)
        return frame_of(FRAME_PROSE, REASONING);
    return grammar->may_think && enforces_headers(grammar)
               ? frame_of(FRAME_HEADER, 0)
               : answer_frame(grammar, grammar->may_think ? FRESH : 0);
}

/* Calls */

/* `markdown` is as it was before the call. One that may be quoted must be valid all the same, since
 * it counts if its code is never closed. */
static Frame after_call(const Grammar *grammar, Markdown markdown) {
    if (grammar->one_call && markdown_quoting(&markdown) == NOT_QUOTED)
        return frame_of(FRAME_END, 0);
    if (!grammar_allows_text(grammar))
        return frame_of(FRAME_LEAD, AFTER_CALL);
    Frame text = frame_of(FRAME_PROSE, 0);
    markdown_skip_call(&markdown);
    text.prose.markdown = markdown;
    return text;
}

/* A tool's name, `after_name`, its arguments, and then `next`. */
static Frame named_call(Machine *machine, const char *after_name, Frame next) {
    return (Frame){after_name, frame_keep(machine, next), FRAME_TOOL, .blanks = NO_BLANKS,
                   .high = machine->grammar->tools.count};
}

/* From the name on. `next` follows the call, or the list that it is in. */
static Frame tool_name(Machine *machine, Frame next) {
    const CallMarkup *markup = machine->grammar->markup;
    Frame closing = *markup->after_list
                        ? (Frame){NULL, frame_keep(machine, next), FRAME_LIST, .blanks = NO_BLANKS}
                        : frame_before(machine, markup->tags[TAG_END_CALL], next);
    return named_call(machine, markup->after_name,
                      frame_before(machine, markup->after_arguments, closing));
}

static Frame whole_call(Machine *machine, const char *before, Frame next) {
    Frame call =
        frame_before(machine, machine->grammar->markup->before_name, tool_name(machine, next));
    return frame_before(machine, before, call);
}

static Frame after_call_tag(Machine *machine, Markdown markdown) {
    return whole_call(machine, machine->grammar->markup->before_list,
                      after_call(machine->grammar, markdown));
}

/* One name may begin another, so both readings go on. */
static void advance_tool_name(Machine *machine, Frame name, int symbol) {
    const Grammar *grammar = machine->grammar;
    if (!words_narrow(&grammar->tools, &name.low, &name.high, name.at++, symbol))
        return;
    const Word *tool = &grammar->tools.items[name.low];
    Frame arguments = {tool->value, name.parent, FRAME_VALUE,
                       .blanks = grammar->markup->syntax == SYNTAX_JSON ? 0 : NO_BLANKS};
    if (tool->length == name.at)
        frame_emit(machine, frame_before(machine, name.rule, arguments));
    if (grammar->tools.items[name.high - 1].length > name.at)
        frame_emit(machine, name);
}

static void advance_list(Machine *machine, Frame list, int symbol) {
    const CallMarkup *markup = machine->grammar->markup;
    Frame next = frame_at(machine, list.parent);
    frame_advance(machine, frame_before(machine, markup->after_list, next), symbol);
    if (!machine->grammar->one_call)
        frame_advance(machine, whole_call(machine, markup->between_calls, next), symbol);
}

static Frame json_answer(Machine *machine) {
    return (Frame){machine->grammar->answer, frame_keep(machine, frame_of(FRAME_END, 0)),
                   FRAME_VALUE, .blanks = NO_BLANKS};
}

/* Harmony. A message that is a call or an enforced answer is the turn's last. */
static void advance_header(Machine *machine, int symbol) {
    static const char preamble[] = "<|channel|>commentary<|message|>";
    /* Around a tool's name, as gpt-oss writes it and then as its template does. */
    static const char *const recipients[][2] = {
        {"<|channel|>commentary to=functions.", " <|constrain|>json<|message|>"},
        {"<|channel|>commentary to=functions.", " json<|message|>"},
        {"<|channel|>commentary to=functions.", "<|message|>"},
        {" to=functions.", "<|channel|>commentary <|constrain|>json<|message|>"},
        {" to=functions.", "<|channel|>commentary json<|message|>"},
    };
    const Grammar *grammar = machine->grammar;
    const CallMarkup *markup = grammar->markup;
    Frame text = grammar->text ? answer_frame(grammar, 0) : frame_of(FRAME_PROSE, 0),
          end = frame_of(FRAME_END, 0);
    frame_advance(machine,
                  frame_before(machine, markup->before_reasoning, frame_of(FRAME_PROSE, REASONING)),
                  symbol);
    if (!grammar->calls_required)
        frame_advance(machine,
                      frame_before(machine, markup->before_answer,
                                   grammar->answer ? json_answer(machine) : text),
                      symbol);
    if (grammar_allows_text(grammar))
        frame_advance(machine, frame_before(machine, preamble, text), symbol);
    for (size_t i = 0; grammar->tools.count && i < COUNT_OF(recipients); i++)
        frame_advance(
            machine,
            frame_before(machine, recipients[i][0], named_call(machine, recipients[i][1], end)),
            symbol);
}

/* Nothing comes before a text that a regex matches, but the tag that opens reasoning. */
static void advance_text_lead(Machine *machine, Frame lead, int symbol) {
    const char *opener = machine->grammar->markup->tags[TAG_THINK];
    if (lead.flags & FRESH && opener)
        frame_advance(machine, frame_before(machine, opener, reasoning_frame(machine->grammar)),
                      symbol);
    uint32_t end = frame_keep(machine, frame_of(FRAME_END, 0));
    frame_advance(machine, (Frame){lead.rule, end, FRAME_STRING, .blanks = NO_BLANKS}, symbol);
}

static void advance_lead(Machine *machine, Frame lead, int symbol) {
    const Grammar *grammar = machine->grammar;
    const char *const *tags = grammar->markup->tags;
    if (symbol == '\n') {
        if (++lead.count <= MAX_LEADING_NEWLINES)
            frame_emit(machine, lead);
    } else if (symbol == '<' || symbol >= TAG_SYMBOL) {
        if (lead.flags & FRESH && tags[TAG_THINK])
            frame_advance(machine, frame_before(machine, tags[TAG_THINK], reasoning_frame(grammar)),
                          symbol);
        /* Without a tag for calls, the prompt has begun a message that must end first. */
        if (grammar->tools.count)
            frame_advance(
                machine,
                tags[TAG_CALL]
                    ? frame_before(machine, tags[TAG_CALL], after_call_tag(machine, (Markdown){0}))
                    : frame_before(machine, tags[TAG_END_THINK], after_reasoning(machine)),
                symbol);
    } else if (grammar->answer && !(lead.flags & AFTER_CALL)) {
        frame_advance(machine, json_answer(machine), symbol);
    }
}

/* Prose */

/* In an answer, to enforce them. In reasoning, to know whether the turn may end there. */
static bool watches_calls(const Grammar *grammar, unsigned flags) {
    return grammar->markup->tags[TAG_CALL] &&
           (flags & REASONING ? grammar->free_calls : grammar->tools.count > 0);
}

static bool may_open_reasoning(const Grammar *grammar, unsigned flags) {
    return flags & FRESH || (grammar->markup->thinks_anywhere && !(flags & REASONING));
}

/* What means something here, a bit for each. */
static unsigned watched_in(const Grammar *grammar, const Frame *frame) {
    unsigned flags = frame->flags, watched = 0;
    if (flags & REASONING || enforces_headers(grammar))
        watched |= 1u << TAG_END_THINK;
    if (may_open_reasoning(grammar, flags))
        watched |= 1u << TAG_THINK;
    if (!watches_calls(grammar, flags))
        return watched;
    watched |= 1u << TAG_CALL | 1u << SPELLED_CALL;
    if (grammar->markup->syntax == SYNTAX_XML && flags & LINE_START && !(flags & AFTER_OPENER) &&
        markdown_quoting(&frame->prose.markdown) == NOT_QUOTED)
        watched |= 1u << BARE_FUNCTION;
    if (flags & HAS_CALL)
        watched |= 1u << END_FUNCTION | 1u << TAG_END_CALL;
    return watched;
}

/* `text` is the frame that would follow if the tag were only text, and `before` the Markdown at the
 * tag's start. */
static Frame after_watched(Machine *machine, unsigned watched, Frame text, Markdown before) {
    const Grammar *grammar = machine->grammar;
    bool in_reasoning = text.flags & REASONING;
    if (watched == SPELLED_CALL && grammar->markup->spelled_call)
        watched = TAG_CALL;
    if (watched == TAG_THINK)
        return reasoning_frame(grammar);
    if (watched == TAG_END_THINK)
        return after_reasoning(machine);
    if (watched == TAG_END_CALL || watched == END_FUNCTION)
        text.flags |= AFTER_CALL;
    else if (markdown_quoting(&before) == QUOTED)
        markdown_note_example(&text.prose.markdown);
    else if (watched == SPELLED_CALL)
        text.flags |= in_reasoning ? 0 : AFTER_OPENER;
    else if (in_reasoning)
        text.flags |= watched == TAG_CALL && grammar->markup->syntax != SYNTAX_GEMMA ? AFTER_OPENER
                                                                                     : HAS_CALL;
    else
        return watched == TAG_CALL ? after_call_tag(machine, before)
                                   : tool_name(machine, after_call(grammar, before));
    return text;
}

/* Characters are followed only so that a budget ends reasoning between two. */
static void follow_reasoning(const Frame *frame, Frame *next, int byte) {
    next->flags |= is_blank(byte) ? AFTER_BLANK : 0;
    next->flags |= frame->flags & AFTER_OPENER && (byte == '<' || byte == '{') ? HAS_CALL : 0;
    if (byte >= 0xC2 && byte <= 0xF4) {
        next->prose.missing = 1 + (byte >= 0xE0) + (byte >= 0xF0);
        next->prose.lead_byte = (uint8_t)byte;
    } else if ((byte & 0xC0) == 0x80 && frame->prose.missing) {
        next->prose.missing = frame->prose.missing - 1;
    }
}

static Frame after_text(const Grammar *grammar, const Frame *frame, int byte) {
    unsigned kept = REASONING | HAS_CALL | (is_blank(byte) ? AFTER_CALL | AFTER_OPENER : 0);
    Frame next = frame_of(FRAME_PROSE, (frame->flags & kept) | (byte == '\n' ? LINE_START : 0));
    if (frame->flags & FRESH && is_blank(byte) && frame->prose.leading < MAX_LEADING_BLANKS) {
        next.flags |= FRESH;
        next.prose.leading = frame->prose.leading + 1;
    }
    if (frame->flags & REASONING)
        follow_reasoning(frame, &next, byte);
    if (watches_calls(grammar, frame->flags)) {
        next.prose.markdown = frame->prose.markdown;
        markdown_step(&next.prose.markdown, (char)byte);
    }
    return next;
}

/* Follows the text that opens reasoning. Where no tag has opened it already, only the whole of that
 * text does. False if the symbol is no part of it. */
static bool advance_label(Machine *machine, const Frame *frame, int symbol) {
    const CallMarkup *markup = machine->grammar->markup;
    bool may_begin = !markup->tags[TAG_THINK] && !enforces_headers(machine->grammar) &&
                     may_open_reasoning(machine->grammar, frame->flags);
    size_t at = frame->prose.labelled;
    size_t matched = frame->flags & LABEL || may_begin
                         ? symbol_match(machine, markup->before_reasoning + at, symbol)
                         : 0;
    if (!matched)
        return false;
    Frame next = frame_of(FRAME_PROSE, (frame->flags & REASONING) | LABEL);
    next.prose.labelled = (uint8_t)(at + matched);
    frame_emit(machine,
               markup->before_reasoning[at + matched] ? next : frame_of(FRAME_PROSE, REASONING));
    return true;
}

static void advance_tag_token(Machine *machine, const Frame *frame, ControlTag tag) {
    const Grammar *grammar = machine->grammar;
    Frame next = after_text(grammar, frame, '<');
    if (tag <= TAG_END_CALL && watched_in(grammar, frame) >> tag & 1)
        frame_emit(machine, after_watched(machine, tag, next, frame->prose.markdown));
    else if (!enforces_headers(grammar))
        frame_emit(machine, next);
}

/* What a < may begin here. */
static unsigned spelled_from(const Machine *machine, const Frame *frame) {
    unsigned watched = watched_in(machine->grammar, frame);
    for (ControlTag tag = 0; tag <= TAG_END_CALL; tag++)
        if (machine->tag_tokens >> tag & 1 || !machine->grammar->markup->tags[tag])
            watched &= ~(1u << tag);
    return watched;
}

/* Any byte may come. */
static void advance_prose(Machine *machine, const Frame *frame, int byte) {
    Frame next = after_text(machine->grammar, frame, byte);
    bool begins = byte == '<';
    unsigned begun = begins ? spelled_from(machine, frame) : frame->prose.watched, going_on = 0;
    uint8_t at = begins ? 0 : frame->prose.matched;
    Markdown before = begins ? frame->prose.markdown : frame->prose.before_tag;
    for (unsigned watched = 0; watched < WATCHED_COUNT; watched++) {
        const char *text = watched_text(machine->grammar->markup, watched);
        if (!(begun >> watched & 1) || text[at] != byte)
            continue;
        if (!text[at + 1]) {
            frame_emit(machine, after_watched(machine, watched, next, before));
            return;
        }
        going_on |= 1u << watched;
    }
    if (going_on) {
        next.prose.watched = (uint8_t)going_on;
        next.prose.matched = at + 1;
        next.prose.before_tag = before;
        next.prose.tag_leads = begins ? frame->flags & LINE_START : frame->prose.tag_leads;
    }
    frame_emit(machine, next);
}

void turn_advance(Machine *machine, Frame frame, int symbol) {
    if (frame.kind == FRAME_TOOL)
        advance_tool_name(machine, frame, symbol);
    else if (frame.kind == FRAME_LIST)
        advance_list(machine, frame, symbol);
    else if (frame.kind == FRAME_HEADER)
        advance_header(machine, symbol);
    else if (frame.kind == FRAME_LEAD && frame.rule)
        advance_text_lead(machine, frame, symbol);
    else if (frame.kind == FRAME_LEAD)
        advance_lead(machine, frame, symbol);
    else if (frame.kind == FRAME_END || advance_label(machine, &frame, symbol))
        return;
    else if (symbol >= TAG_SYMBOL)
        advance_tag_token(machine, &frame, (ControlTag)(symbol - TAG_SYMBOL));
    else
        advance_prose(machine, &frame, symbol);
}

/* A reply that ends in reasoning has no answer, unless it ends with a call for the parser. */
bool turn_may_end(const Frame *frame) {
    if (frame->kind == FRAME_LEAD && frame->rule)
        return spelling_is_whole(frame->rule, &(Spelling){0});
    return frame->flags & AFTER_CALL || frame->kind == FRAME_END ||
           (frame->kind == FRAME_PROSE && !(frame->flags & REASONING));
}

/* Templates put the tag on a line of its own, and the next turn reuses only what they write. */
static const char *closer_of(const CallMarkup *markup, const Frame *frame) {
    const char *tag = markup->tags[TAG_END_THINK];
    if (frame->prose.tag_leads && frame->prose.watched >> TAG_END_THINK & 1)
        return tag + frame->prose.matched;
    return frame->flags & LINE_START || !*markup->end_reasoning ? tag : markup->end_reasoning;
}

Prose turn_prose(const Grammar *grammar, const Frame *frame) {
    if (frame->kind != FRAME_PROSE)
        return (Prose){.after_call = frame->kind == FRAME_LEAD && frame->flags & AFTER_CALL};
    Prose prose = {true,
                   frame->flags & REASONING,
                   .in_label = frame->flags & LABEL,
                   .may_reason = frame->flags & REASONING ||
                                 may_open_reasoning(grammar, frame->flags) ||
                                 frame->prose.watched >> TAG_THINK & 1,
                   .after_blank = frame->flags & AFTER_BLANK,
                   .closer = closer_of(grammar->markup, frame)};
    if (frame->prose.missing) {
        uint8_t lead = frame->prose.lead_byte;
        prose.lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
        prose.highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    }
    return prose;
}
