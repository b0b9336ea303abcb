#include "response.h"

#include "base/random.h"

static ReplyBlock *last_block(const Choice *choice) {
    return choice->count ? &choice->blocks[choice->count - 1] : NULL;
}

static void stream(ReplyEvent event, ReplyWriter *write, Buffer *out) {
    event.block = last_block(event.choice);
    if (write && event.response->streamed)
        write(&event, out);
}

/* Blocks */

/* The reply's parser withholds a call's last brace until the call is sure. */
static bool is_whole_call(const ReplyBlock *call) {
    int depth = 0;
    bool in_string = false;
    for (size_t i = 0; i < call->text.length; i++) {
        char byte = call->text.data[i];
        if (byte == '"')
            in_string = !in_string;
        else if (in_string)
            i += byte == '\\';
        else
            depth += (byte == '{') - (byte == '}');
    }
    return call->text.length && !depth;
}

static void end_block(ReplyEvent event, Buffer *out) {
    ReplyBlock *last = last_block(event.choice);
    if (!last || last->ended || (last->kind == BLOCK_CALL && !is_whole_call(last)))
        return;
    last->ended = true;
    stream(event, event.response->dialect->end_block, out);
}

static void begin_block(ReplyEvent event, BlockKind kind, Span name, Buffer *out) {
    Choice *choice = event.choice;
    end_block(event, out);
    uint64_t number = (uint64_t)choice->index << 32 | (uint64_t)choice->count;
    ReplyBlock block = {.kind = kind,
                        .id = random_at(event.response->id ^ event.response->secret, number),
                        .index = choice->count,
                        .call = choice->calls};
    text_add(&block.name, name);
    choice->blocks = array_grow(choice->blocks, (size_t)choice->count, sizeof block);
    choice->blocks[choice->count++] = block;
    choice->calls += kind == BLOCK_CALL;
    stream(event, event.response->dialect->begin_block, out);
}

static void grow_block(ReplyEvent event, BlockKind kind, Span text, Buffer *out) {
    if (!text.length || (kind == BLOCK_REASONING && event.response->hides_reasoning))
        return;
    if (!event.choice->count || last_block(event.choice)->kind != kind)
        begin_block(event, kind, span_of_text(""), out);
    text_add(&last_block(event.choice)->text, text);
    event.text = text;
    stream(event, event.response->dialect->grow_block, out);
}

static void drop_block(Choice *choice) {
    ReplyBlock *last = &choice->blocks[--choice->count];
    choice->calls = last->call;
    buffer_free(&last->name);
    buffer_free(&last->text);
}

static void add_piece(ReplyEvent event, const Piece *piece, Buffer *out) {
    static const BlockKind grown[] = {[PIECE_REASONING] = BLOCK_REASONING,
                                      [PIECE_CONTENT] = BLOCK_TEXT,
                                      [PIECE_ARGUMENTS] = BLOCK_CALL};
    if (piece->kind == PIECE_CALL) {
        begin_block(event, BLOCK_CALL, span_of(&piece->text), out);
    } else if (piece->kind != PIECE_RETRACT) {
        grow_block(event, grown[piece->kind], span_of(&piece->text), out);
    } else if (!event.response->streamed) {
        REQUIRE(event.choice->count && last_block(event.choice)->kind == BLOCK_CALL);
        drop_block(event.choice);
    }
}

/* The response */

void response_write(Response *response, const Event *event, Buffer *out) {
    const Dialect *dialect = response->dialect;
    if (event->kind == EVENT_ENCODED) {
        if (response->ready.length)
            buffer_add(out, response->ready.data, response->ready.length);
        else
            dialect->write_ids(event->ids, out);
        return;
    }
    if (event->kind == EVENT_POOLED) {
        dialect->write_pooled(response, event->usage, out);
        return;
    }
    ReplyEvent reply = {response, event, .choice = &response->choices[event->choice]};
    if (event->logprobs.tokens && dialect->take_logprobs)
        dialect->take_logprobs(&reply);
    if (event->kind == EVENT_PIECES) {
        for (size_t i = 0; i < event->pieces->count; i++)
            add_piece(reply, &event->pieces->items[i], out);
    } else if (event->kind == EVENT_FINISHED) {
        reply.choice->finish = event->finish;
        end_block(reply, out);
        stream(reply, dialect->finish, out);
        if (!response->streamed && event_is_last(event))
            dialect->write_whole(&reply, out);
    } else {
        stream(reply, event->kind == EVENT_ACCEPTED ? dialect->begin : dialect->fail, out);
    }
}

void response_keep_alive(const Response *response, Buffer *out) {
    if (response->dialect->keep_alive)
        response->dialect->keep_alive(&(ReplyEvent){.response = response}, out);
    else
        buffer_add_text(out, ": keep-alive\n\n");
}

void response_free(Response *response) {
    if (response->state)
        response->dialect->free_state(response);
    for (int i = 0; i < response->choice_count; i++) {
        while (response->choices[i].count)
            drop_block(&response->choices[i]);
        free(response->choices[i].blocks);
        for (int list = 0; list < LOGPROB_LISTS; list++)
            buffer_free(&response->choices[i].logprobs[list]);
    }
    free(response->choices);
    free(response->asked_model);
    buffer_free(&response->ready);
    *response = (Response){.dialect = response->dialect};
}
