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
    match records(file).find(|record| record.get(2).and_then(|text| id(text)) == Some(number)) {
        Some(record) => record[0].to_owned(),
        None => number.to_string(),
    }
}

impl Account {
    /// A relative path, or one under `~`, starts from the account's home directory.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        Path::new(&self.home).join(path.strip_prefix("~").unwrap_or(path)).components().collect()
    }

    /// `wanted` is `USER` or `USER:GROUP`. `None` means the default user if one is set, else `user`, else root.
    pub fn find(wanted: Option<&str>) -> Result<Self, Box<Reply>> {
        let Names { passwd, group } = Names::read();
        let default = crate::lock(&crate::settings::DEFAULT_USER).clone();
        let account = match wanted.or(default.as_deref()) {
            Some(wanted) => Self::parse(wanted, &passwd, &group),
            None => Self::parse("user", &passwd, &group).or_else(|_| Self::parse("0", &passwd, &group)),
        };
        account.map_err(|why| Box::new(Reply::Refused { fault: Fault::UnknownUser, why }))
    }

    fn parse(wanted: &str, passwd: &str, groups: &str) -> Result<Self, String> {
        let (user, group) = match wanted.split_once(':') {
            Some((user, group)) => (user, Some(group.trim())),
            None => (wanted, None),
        };
        let user = if user.trim() == "root" { "0" } else { user.trim() };
        let Some(mut account) = Self::listed(user, passwd).or_else(|| Self::unlisted(user)) else {
            return Err(format!("the guest has no user {user:?}"));
        };
        if let Some(group) = group {
            let named =
                records(groups).find(|record| record[0] == group).and_then(|record| id(record.get(2)?));
            account.gid =
                named.or_else(|| id(group)).ok_or_else(|| format!("the guest has no group {group:?}"))?;
        }
        account.groups.push(account.gid);
        for record in records(groups) {
            if let [_, _, gid, members] = record[..]
                && members.split(',').any(|member| member == account.name)
                && let Some(gid) = id(gid)
            {
                account.groups.push(gid);
            }
        }
        Ok(account)
    }

    /// The first valid line of `passwd` that has this name or number. The groups are left empty.
    fn listed(user: &str, passwd: &str) -> Option<Self> {
        records(passwd).find_map(|record| match record[..] {
            [name, _, uid, gid, _, home, shell] if user == name || user == uid => Some(Self {
                name: name.into(),
                uid: id(uid)?,
                gid: id(gid)?,
                groups: Vec::new(),
                home: home.into(),
                shell: shell.into(),
            }),
            _ => None,
        })
    }

    /// A number that `passwd` does not list is in group 0, as in Docker. Images with a numbered user expect that.
    fn unlisted(user: &str) -> Option<Self> {
        let uid = id(user)?;
        Some(Self {
            name: user.into(),
            uid,
            gid: 0,
            groups: Vec::new(),
            home: "/".into(),
            shell: "/bin/sh".into(),
        })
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

    #[derive(Debug, PartialEq)]
    struct Ids {
        uid: u32,
        gid: u32,
        groups: Vec<u32>,
        home: String,
    }

    fn ids(wanted: &str) -> Result<Ids, String> {
        let passwd = "root:x:0:0::/root:/bin/bash\r\nbroken\nuser:x:1000:100::/home/user:/bin/bash\n";
        let groups = "sudo:x:27:other,user\nstaff:x:50:\n";
        let Account { uid, gid, groups, home, .. } = Account::parse(wanted, passwd, groups)?;
        Ok(Ids { uid, gid, groups, home })
    }

    #[test]
    fn names_and_numbers_find_the_same_account() {
        assert_eq!(
            ids("user"),
            Ok(Ids { uid: 1000, gid: 100, groups: vec![100, 27], home: "/home/user".into() })
        );
        assert_eq!(ids(" 1000 "), ids("user"));
        assert_eq!(
            ids("user:staff"),
            Ok(Ids { uid: 1000, gid: 50, groups: vec![50, 27], home: "/home/user".into() })
        );
        assert_eq!(ids("7:8"), Ok(Ids { uid: 7, gid: 8, groups: vec![8], home: "/".into() }));
    }

    #[test]
    fn an_unknown_user_or_group_is_named() {
        assert!(ids("nobody").unwrap_err().contains("no user \"nobody\""));
        assert!(ids("user:wheel").unwrap_err().contains("no group \"wheel\""));
        assert!(ids("4294967295").is_err());
    }
}
