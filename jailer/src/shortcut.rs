//! The start of a seccomp filter: it allows the system calls that have no conditions. Every other call falls
//! through to the rest of the filter.
//!
//! Each time a filter is installed, the kernel compiles it and runs it once for every system call number.
//! That delays each VM's start, so this takes one instruction a call where seccompiler takes five.

use seccompiler::{BpfProgram, SeccompAction, sock_filter};

const LOAD: u16 = 0x20;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_GREATER: u16 = 0x25;
const RETURN: u16 = 0x06;

const NUMBER_OFFSET: u32 = 0;
const ARCHITECTURE_OFFSET: u32 = 4;
const X86_64: u32 = 0xc000_003e;
const GROUP_SIZE: usize = 8;

fn instruction(code: u16, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code, jt, jf, k }
}

/// Builds the instructions that allow `numbers`, which must be in ascending order.
///
/// The numbers are split into groups, and a call skips each group whose last number is below its own.
pub(crate) fn allow(numbers: &[u32]) -> BpfProgram {
    // Built from the end, so that each jump to the end knows how many instructions follow it.
    let mut groups = Vec::new();
    for group in numbers.chunks(GROUP_SIZE).rev() {
        let count = u8::try_from(group.len()).expect("a group has at most 8 numbers");
        let last = group[group.len() - 1];
        let mut code = vec![instruction(IF_GREATER, last, count + 2, 0)];
        for (to_return, &number) in (1..=count).rev().zip(group) {
            code.push(instruction(IF_EQUAL, number, to_return, 0));
        }
        code.push(jump_over(1 + groups.len()));
        code.push(instruction(RETURN, SeccompAction::Allow.into(), 0, 0));
        groups.splice(..0, code);
    }
    let mut program = vec![
        instruction(LOAD, ARCHITECTURE_OFFSET, 0, 0),
        instruction(IF_EQUAL, X86_64, 1, 0),
        jump_over(1 + groups.len()),
        instruction(LOAD, NUMBER_OFFSET, 0, 0),
    ];
    program.extend(groups);
    program
}

fn jump_over(instructions: usize) -> sock_filter {
    instruction(JUMP, u32::try_from(instructions).unwrap_or(u32::MAX), 0, 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the program allows the call, rather than falling through to the rest of the filter.
    fn allows(program: &BpfProgram, architecture: u32, number: u32) -> bool {
        let mut at = 0;
        let mut value = 0;
        while let Some(&sock_filter { code, jt, jf, k }) = program.get(at) {
            at += 1;
            match code {
                LOAD => value = if k == NUMBER_OFFSET { number } else { architecture },
                JUMP => at += k as usize,
                IF_EQUAL => at += usize::from(if value == k { jt } else { jf }),
                IF_GREATER => at += usize::from(if value > k { jt } else { jf }),
                _ => return true,
            }
        }
        assert_eq!(at, program.len());
        false
    }

    #[test]
    fn exactly_the_listed_calls_of_our_architecture_are_allowed() {
        for count in 0..70 {
            let listed: Vec<u32> = (0..count).map(|index| index * 7 + index % 2).collect();
            let program = allow(&listed);
            for number in (0..512).chain([1 << 30, u32::MAX]) {
                assert_eq!(allows(&program, X86_64, number), listed.contains(&number));
                assert!(!allows(&program, 0x4000_0003, number));
            }
        }
    }
}
