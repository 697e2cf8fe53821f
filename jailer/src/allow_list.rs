//! The system calls that a jail lets through, and their compilation to BPF.

use std::collections::BTreeMap;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

use crate::shortcut;

/// What the allocator, locks and thread exit need in any Rust thread.
const RUNTIME: &[i64] = &[
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_close,
    libc::SYS_exit,
    libc::SYS_futex,
    libc::SYS_getpid,
    libc::SYS_getrandom,
    libc::SYS_gettid,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sched_yield,
    libc::SYS_sigaltstack,
];

/// glibc repeats these on every thread of a process, and aborts if the results differ.
/// Without capabilities they grant nothing.
const SET_ID: &[i64] = &[
    libc::SYS_setgid,
    libc::SYS_setgroups,
    libc::SYS_setregid,
    libc::SYS_setresgid,
    libc::SYS_setresuid,
    libc::SYS_setreuid,
    libc::SYS_setuid,
];

/// A test of the low 32 bits of one argument.
#[derive(Clone, Debug, PartialEq)]
struct Argument {
    index: u8,
    mask: u32,
    value: u32,
}

/// The system calls that a jailed thread may make.
#[derive(Clone, Debug)]
pub struct AllowList {
    /// Each call passes if all the tests of any one alternative hold.
    calls: BTreeMap<i64, Vec<Vec<Argument>>>,
}

impl Default for AllowList {
    fn default() -> Self {
        Self::new()
    }
}

impl AllowList {
    /// Allows only what any thread needs to allocate, lock and end. No memory can be made executable.
    pub fn new() -> Self {
        let not_executable = || vec![Argument { index: 2, mask: libc::PROT_EXEC.cast_unsigned(), value: 0 }];
        Self { calls: BTreeMap::new() }
            .calls(RUNTIME)
            .calls(SET_ID)
            .alternative(libc::SYS_mmap, not_executable())
            .alternative(libc::SYS_mprotect, not_executable())
            // Debug builds check a descriptor before they close it.
            .call_with(libc::SYS_fcntl, &[(1, libc::F_GETFD.cast_unsigned())])
    }

    /// Allows a system call with any arguments.
    pub fn call(self, number: i64) -> Self {
        self.alternative(number, Vec::new())
    }

    /// Allows several system calls with any arguments.
    pub fn calls(self, numbers: &[i64]) -> Self {
        numbers.iter().copied().fold(self, Self::call)
    }

    /// Allows a system call when each `(index, value)` matches that 32-bit argument.
    pub fn call_with(self, number: i64, arguments: &[(u8, u32)]) -> Self {
        let tests = arguments.iter().map(|&(index, value)| Argument { index, mask: u32::MAX, value });
        self.alternative(number, tests.collect())
    }

    /// Allows a system call when these bits of one argument have this value.
    pub fn call_with_bits(self, number: i64, index: u8, mask: u32, value: u32) -> Self {
        self.alternative(number, vec![Argument { index, mask, value }])
    }

    /// Allows what either list does.
    pub fn and(mut self, other: Self) -> Self {
        for (number, alternatives) in other.calls {
            let ours = self.calls.entry(number).or_default();
            for tests in alternatives {
                if !ours.contains(&tests) {
                    ours.push(tests);
                }
            }
        }
        self
    }

    /// Allows one ioctl request.
    pub fn ioctl(self, request: u32) -> Self {
        self.call_with(libc::SYS_ioctl, &[(1, request)])
    }

    fn alternative(mut self, number: i64, tests: Vec<Argument>) -> Self {
        self.calls.entry(number).or_default().push(tests);
        self
    }

    pub(crate) fn compile(self, otherwise: SeccompAction) -> Result<BpfProgram, BackendError> {
        let (mut always, mut rules) = (Vec::new(), BTreeMap::new());
        for (number, alternatives) in self.calls {
            match u32::try_from(number) {
                Ok(number) if alternatives.iter().any(Vec::is_empty) => always.push(number),
                _ => {
                    drop(rules.insert(
                        number,
                        alternatives.iter().map(|tests| rule(tests)).collect::<Result<_, _>>()?,
                    ))
                }
            }
        }
        let rest: BpfProgram =
            SeccompFilter::new(rules, otherwise, SeccompAction::Allow, TargetArch::x86_64)?.try_into()?;
        Ok([shortcut::allow(&always), rest].concat())
    }
}

fn rule(tests: &[Argument]) -> Result<SeccompRule, BackendError> {
    let conditions = tests.iter().map(|test| {
        let operator = SeccompCmpOp::MaskedEq(test.mask.into());
        SeccompCondition::new(test.index, SeccompCmpArgLen::Dword, operator, test.value.into())
    });
    SeccompRule::new(conditions.collect::<Result<_, _>>()?)
}
