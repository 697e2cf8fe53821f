//! Finds the account that a command runs as. A static program has no NSS, so this reads the files.

use std::path::{Path, PathBuf};

use guest_protocol::wire::{Fault, Reply};

pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
    pub shell: String,
}

/// The guest's users and groups. An image may have neither file, and numbers still work there.
pub struct Names {
    passwd: String,
    group: String,
}

impl Names {
    pub fn read() -> Self {
        let read = |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
        Self { passwd: read("/etc/passwd"), group: read("/etc/group") }
    }

    pub fn user(&self, uid: u32) -> String {
        name_of(&self.passwd, uid)
    }

    pub fn group(&self, gid: u32) -> String {
        name_of(&self.group, gid)
    }
}

fn name_of(file: &str, number: u32) -> String {
    let found = records(file).find(|record| record.get(2).and_then(|text| id(text)) == Some(number));
    found.map_or_else(|| number.to_string(), |record| record[0].to_owned())
}

impl Account {
    /// A relative path, or one under `~`, starts from the home.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        Path::new(&self.home).join(path.strip_prefix("~").unwrap_or(path)).components().collect()
    }

    /// `wanted` is `USER` or `USER:GROUP`. Without it: the default, else `user`, else root.
    pub fn find(wanted: Option<&str>) -> Result<Self, Box<Reply>> {
        let Names { passwd, group } = Names::read();
        let default = crate::lock(&crate::settings::DEFAULT_USER).clone();
        match wanted.or(default.as_deref()) {
            Some(wanted) => Self::parse(wanted, &passwd, &group),
            None => Self::parse("user", &passwd, &group).or_else(|_| Self::parse("0", &passwd, &group)),
        }
        .map_err(|why| Box::new(Reply::Refused { fault: Fault::UnknownUser, why }))
    }

    fn parse(wanted: &str, passwd: &str, groups: &str) -> Result<Self, String> {
        let (user, group) =
            wanted.split_once(':').map_or((wanted, None), |(user, group)| (user, Some(group)));
        let user = if user.trim() == "root" { "0" } else { user.trim() };
        let listed = records(passwd).find_map(|record| match record[..] {
            [name, _, uid, gid, _, home, shell] if user == name || user == uid => {
                Some((name, id(uid)?, id(gid)?, home, shell))
            }
            _ => None,
        });
        // In group 0, as Docker has it and as images with a numbered user expect.
        let unlisted = || id(user).map(|uid| (user, uid, 0, "/", "/bin/sh"));
        let (name, uid, mut gid, home, shell) =
            listed.or_else(unlisted).ok_or_else(|| format!("the guest has no user {user:?}"))?;
        if let Some(group) = group.map(str::trim) {
            let named =
                records(groups).find(|record| record[0] == group).and_then(|record| id(record.get(2)?));
            gid = named.or_else(|| id(group)).ok_or_else(|| format!("the guest has no group {group:?}"))?;
        }
        let memberships = records(groups).filter_map(|record| match record[..] {
            [_, _, gid, members] if members.split(',').any(|member| member == name) => id(gid),
            _ => None,
        });
        let groups = std::iter::once(gid).chain(memberships).collect();
        Ok(Self { name: name.into(), uid, gid, groups, home: home.into(), shell: shell.into() })
    }
}

fn records(file: &str) -> impl Iterator<Item = Vec<&str>> {
    file.lines().map(|line| line.split(':').collect())
}

/// The largest number means "leave unchanged" to the kernel, which would leave the command as root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(wanted: &str) -> Result<(u32, u32, Vec<u32>, String), String> {
        let passwd = "root:x:0:0::/root:/bin/bash\r\nbroken\nuser:x:1000:100::/home/user:/bin/bash\n";
        let account = Account::parse(wanted, passwd, "sudo:x:27:other,user\nstaff:x:50:\n")?;
        Ok((account.uid, account.gid, account.groups, account.home))
    }

    #[test]
    fn names_and_numbers_find_the_same_account() {
        assert_eq!(ids("user"), Ok((1000, 100, vec![100, 27], "/home/user".into())));
        assert_eq!(ids(" 1000 "), ids("user"));
        assert_eq!(ids("user:staff"), Ok((1000, 50, vec![50, 27], "/home/user".into())));
        assert_eq!(ids("7:8"), Ok((7, 8, vec![8], "/".into())));
    }

    #[test]
    fn an_unknown_user_or_group_is_named() {
        assert!(ids("nobody").unwrap_err().contains("no user \"nobody\""));
        assert!(ids("user:wheel").unwrap_err().contains("no group \"wheel\""));
        assert!(ids("4294967295").is_err());
    }
}
