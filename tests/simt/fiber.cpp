#include "tests/simt/fiber.h"

#define SWITCH_FUNCTION(body)                                                                      \
    asm(".pushsection .text\n.balign 16\n.globl simt_switch\n.hidden simt_switch\n"                \
        ".type simt_switch, %function\nsimt_switch:\n" body ".popsection\n")

#if defined(__x86_64__)

SWITCH_FUNCTION(R"(
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");

/* Six registers, the address to return to, and where the entry's own would be. */
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;

#elif defined(__aarch64__)

SWITCH_FUNCTION(R"(
    stp x29, x30, [sp, -160]!
    stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]
    stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]
    stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]
    ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]
    ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
    ldp x29, x30, [sp], 160
    ret
)");

constexpr int FRAME_WORDS = 20, RETURN_WORD = 1;

#else
#error "the emulator's fibers are written for x86-64 and aarch64"
#endif

void *simt::new_fiber(char *top, void (*entry)()) {
    void **frame = reinterpret_cast<void **>(top) - FRAME_WORDS;
    frame[RETURN_WORD] = reinterpret_cast<void *>(entry);
    return frame;
}
