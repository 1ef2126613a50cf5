//! Users and groups, by id or by the image's own `/etc/passwd` and `/etc/group`.

use oci_spec::runtime::{User, UserBuilder};

use crate::base::api::{LinuxContainerSecurityContext, LinuxContainerUser, SupplementalGroupsPolicy};
use crate::base::error::{Context, Result};
use crate::container::rootfs::Rootfs;
use crate::{ensure, format_err};

const FILE_LIMIT: u64 = 16 << 20;
/// As in the kernel.
const MOST_GROUPS: usize = 65536;

pub fn resolve(
    security: &LinuxContainerSecurityContext,
    image_user: &str,
    rootfs: &Rootfs,
) -> Result<LinuxContainerUser> {
    let read = |name: &str| -> Result<String> {
        let bytes = rootfs.read(name, FILE_LIMIT).with_context(|| format!("the image's {name}"))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    choose(security, image_user, &read("/etc/passwd")?, &read("/etc/group")?)
}

fn choose(
    security: &LinuxContainerSecurityContext,
    image_user: &str,
    passwd: &str,
    groups: &str,
) -> Result<LinuxContainerUser> {
    let requested = match (&security.run_as_user, &*security.run_as_username) {
        (Some(uid), _) => Some(uid.value.to_string()),
        (None, "") => None,
        (None, name) => Some(name.to_owned()),
    };
    ensure!(
        requested.is_some() || security.run_as_group.is_none(),
        Invalid,
        "run_as_group needs run_as_user or run_as_username"
    );
    let spec = requested.as_deref().unwrap_or(image_user);
    let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
    let user = if user.is_empty() { "0" } else { user };
    // A number too large to parse must not be looked up as a name, which the image could give to root.
    let is_number = user.bytes().all(|byte| byte.is_ascii_digit());
    ensure!(!is_number || user.parse::<u32>().is_ok(), Invalid, "{user} is not a valid user id");

    let account = find(passwd, user);
    let uid = user.parse().ok().or(account.map(|account| account.id));
    let uid = uid.ok_or_else(|| format_err!(Invalid, "user {user:?} is not in the image's /etc/passwd"))?;
    let gid = match (&security.run_as_group, group) {
        (Some(gid), _) => gid.value,
        (None, "") => account.and_then(|account| account.last.parse().ok()).unwrap_or(0),
        (None, group) => (group.parse().ok().or_else(|| Some(find(groups, group)?.id)))
            .ok_or_else(|| format_err!(Invalid, "group {group:?} is not in the image's /etc/group"))?,
    };
    // With the primary group among them, a setgid program cannot be used to shed it.
    let mut supplemental_groups = [&[gid], &security.supplemental_groups[..]].concat();
    if let Some(account) = account.filter(|_| security.supplemental_groups_policy() == SupplementalGroupsPolicy::Merge)
    {
        let is_member = |group: &AccountLine| group.last.split(',').any(|member| member == account.name);
        supplemental_groups.extend(entries(groups).filter(is_member).map(|group| group.id));
    }
    supplemental_groups.sort_unstable();
    supplemental_groups.dedup();
    ensure!(supplemental_groups.len() <= MOST_GROUPS, Invalid, "user {user:?} is in more than {MOST_GROUPS} groups");
    Ok(LinuxContainerUser { uid, gid, supplemental_groups })
}

pub fn to_oci(user: &LinuxContainerUser) -> Result<User> {
    // To the kernel the highest value means "leave as it is", which here would be root.
    let id = |id: i64| {
        u32::try_from(id)
            .ok()
            .filter(|id| *id != u32::MAX)
            .ok_or_else(|| format_err!(Invalid, "{id} is not a valid user or group id"))
    };
    let groups = user.supplemental_groups.iter().map(|group| id(*group)).collect::<Result<Vec<_>>>()?;
    Ok(UserBuilder::default().uid(id(user.uid)?).gid(id(user.gid)?).additional_gids(groups).build()?)
}

/// The first fields of a line, which both files share.
#[derive(Clone, Copy)]
struct AccountLine<'a> {
    name: &'a str,
    id: i64,
    /// A user's group, or a group's members.
    last: &'a str,
}

fn entries(file: &str) -> impl Iterator<Item = AccountLine<'_>> {
    file.lines().filter_map(|line| {
        let mut fields = line.trim().split(':');
        Some(AccountLine {
            name: fields.next()?,
            id: fields.nth(1)?.parse().ok()?,
            last: fields.next().unwrap_or_default(),
        })
    })
}

/// A number is always an id, or an image could name root "1000".
fn find<'a>(file: &'a str, name_or_id: &str) -> Option<AccountLine<'a>> {
    let id = name_or_id.parse().ok();
    entries(file).find(|entry| id.map_or(entry.name == name_or_id, |id: i64| entry.id == id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_images_user_is_read_in_each_form() {
        let passwd = "1000:x:0:0::/:/bin/sh\nweb:x:33:34::/:/bin/sh\n";
        let groups = "web:x:34:\nlogs:x:50:db,web\n";
        let ids =
            |user| choose(&Default::default(), user, passwd, groups).map(|u| (u.uid, u.gid, u.supplemental_groups));
        assert_eq!(ids(""), Ok((0, 0, vec![0])));
        assert_eq!(ids("web"), Ok((33, 34, vec![34, 50])));
        assert_eq!(ids("33:logs"), Ok((33, 50, vec![50])));
        assert_eq!(ids("1000:7"), Ok((1000, 7, vec![7])));
        assert!(ids("nobody").unwrap_err().message.contains("\"nobody\""));
        assert!(to_oci(&LinuxContainerUser { uid: 1 << 32, ..Default::default() }).is_err());
    }
}
