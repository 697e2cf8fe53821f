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

/// A condition on the low 32 bits of one argument.
#[derive(Clone, Debug, PartialEq)]
struct Condition {
    index: u8,
    mask: u32,
    value: u32,
}

/// The system calls that a jailed thread may make.
#[derive(Clone, Debug)]
pub struct AllowList {
    /// The alternatives for each system call number. A call passes if it meets every condition of any
    /// one alternative.
    calls: BTreeMap<i64, Vec<Vec<Condition>>>,
}

impl Default for AllowList {
    fn default() -> Self {
        Self::new()
    }
}

impl AllowList {
    /// Allows only what any thread needs to allocate, lock and end. No memory can be made executable.
    pub fn new() -> Self {
        let not_executable = || vec![Condition { index: 2, mask: libc::PROT_EXEC.cast_unsigned(), value: 0 }];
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
    pub fn calls(mut self, numbers: &[i64]) -> Self {
        for &number in numbers {
            self = self.call(number);
        }
        self
    }

    /// Allows a system call when each `(index, value)` matches that 32-bit argument.
    pub fn call_with(self, number: i64, arguments: &[(u8, u32)]) -> Self {
        let conditions = arguments.iter().map(|&(index, value)| Condition { index, mask: u32::MAX, value });
        self.alternative(number, conditions.collect())
    }

    /// Allows a system call when the bits `mask` of the argument at `index` equal `value`.
    pub fn call_with_bits(self, number: i64, index: u8, mask: u32, value: u32) -> Self {
        self.alternative(number, vec![Condition { index, mask, value }])
    }

    /// Allows the calls of both lists.
    pub fn and(mut self, other: Self) -> Self {
        for (number, alternatives) in other.calls {
            let ours = self.calls.entry(number).or_default();
            for conditions in alternatives {
                if !ours.contains(&conditions) {
                    ours.push(conditions);
                }
            }
        }
        self
    }

    /// Allows one ioctl request.
    pub fn ioctl(self, request: u32) -> Self {
        self.call_with(libc::SYS_ioctl, &[(1, request)])
    }

    fn alternative(mut self, number: i64, conditions: Vec<Condition>) -> Self {
        self.calls.entry(number).or_default().push(conditions);
        self
    }

    /// Builds a filter that takes the action `otherwise` on every call that is not allowed.
    pub(crate) fn compile(self, otherwise: SeccompAction) -> Result<BpfProgram, BackendError> {
        let mut unconditional = Vec::new();
        let mut rules = BTreeMap::new();
        for (number, alternatives) in self.calls {
            if let Ok(number) = u32::try_from(number)
                && alternatives.iter().any(Vec::is_empty)
            {
                unconditional.push(number);
                continue;
            }
            let call_rules = alternatives.iter().map(|conditions| rule(conditions));
            rules.insert(number, call_rules.collect::<Result<_, _>>()?);
        }
        let conditional: BpfProgram =
            SeccompFilter::new(rules, otherwise, SeccompAction::Allow, TargetArch::x86_64)?.try_into()?;
        Ok([shortcut::allow(&unconditional), conditional].concat())
    }
}

fn rule(conditions: &[Condition]) -> Result<SeccompRule, BackendError> {
    let compiled = conditions.iter().map(|condition| {
        let operator = SeccompCmpOp::MaskedEq(condition.mask.into());
        SeccompCondition::new(condition.index, SeccompCmpArgLen::Dword, operator, condition.value.into())
    });
    SeccompRule::new(compiled.collect::<Result<_, _>>()?)
}
