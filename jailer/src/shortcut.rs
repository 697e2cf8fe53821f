//! The start of a filter: it allows the calls that have no conditions, and leaves the others to what follows.
//!
//! The kernel translates a filter, and runs it once for every call's number, each time that it is installed.
//! That is on the way to each VM's start, so this takes one instruction a call where seccompiler takes five.

use seccompiler::{BpfProgram, SeccompAction, sock_filter};

const LOAD: u16 = 0x20;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_GREATER: u16 = 0x25;
const RETURN: u16 = 0x06;

const NUMBER_OFFSET: u32 = 0;
const ARCHITECTURE_OFFSET: u32 = 4;
const X86_64: u32 = 0xc000_003e;
const GROUP: u8 = 8;

fn step(code: u16, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code, jt, jf, k }
}

/// `numbers` are in rising order.
pub(crate) fn allow(numbers: &[u32]) -> BpfProgram {
    // Built from the end, so that each way out knows how much follows it.
    let leave = |rest: &BpfProgram, more: u32| {
        step(JUMP, u32::try_from(rest.len()).unwrap_or(u32::MAX).saturating_add(more), 0, 0)
    };
    let mut program = Vec::new();
    for group in numbers.chunks(GROUP.into()).rev() {
        let (count, last) = group.iter().fold((0, 0), |(count, _), &number| (count + 1, number));
        let mut steps = vec![step(IF_GREATER, last, count + 2, 0)];
        steps.extend(
            (1..=count).rev().zip(group).map(|(to_return, &number)| step(IF_EQUAL, number, to_return, 0)),
        );
        steps.extend([leave(&program, 1), step(RETURN, SeccompAction::Allow.into(), 0, 0)]);
        program.splice(..0, steps);
    }
    let check = [step(LOAD, ARCHITECTURE_OFFSET, 0, 0), step(IF_EQUAL, X86_64, 1, 0), leave(&program, 1)];
    [&check[..], &[step(LOAD, NUMBER_OFFSET, 0, 0)], &program].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the program allows the call, rather than running on into what would follow it.
    fn allows(program: &BpfProgram, architecture: u32, number: u32) -> bool {
        let (mut at, mut value) = (0, 0);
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
