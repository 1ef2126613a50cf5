//! Network interfaces and their addresses, through rtnetlink. All of this acts in this thread's network namespace.

use std::io;
use std::net::IpAddr;

use nix::libc;
use nix::net::if_::{if_nameindex, if_nametoindex};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER_SIZE: usize = size_of::<libc::nlmsghdr>();
const LOOPBACK_INDEX: u32 = 1;

/// Each with the length of its prefix.
pub fn addresses(interface: &str) -> io::Result<Vec<(IpAddr, u8)>> {
    let ip = |address: nix::sys::socket::SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip()));
        v4.or(address.as_sockaddr_in6().map(|v6| IpAddr::V6(v6.ip())))
    };
    let ones = |mask: IpAddr| octets(mask).iter().map(|octet| octet.count_ones() as u8).sum();
    let of_interface = nix::ifaddrs::getifaddrs()?.filter(|entry| entry.interface_name == interface);
    Ok(of_interface.filter_map(|entry| Some((ip(entry.address?)?, ones(ip(entry.netmask?)?)))).collect())
}

/// It is no error if the interface has the address already.
pub fn add_address(interface: &str, address: IpAddr, prefix_length: u8) -> io::Result<()> {
    let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let index = if_nametoindex(interface)?;
    let ifaddrmsg = [[family as u8, prefix_length, 0, libc::RT_SCOPE_UNIVERSE], index.to_ne_bytes()].concat();
    let body = [ifaddrmsg, attribute(libc::IFA_LOCAL, &octets(address))].concat();
    ignoring(libc::EEXIST, request(libc::RTM_NEWADDR, libc::NLM_F_CREATE | libc::NLM_F_EXCL, &body))
}

/// Makes an interface that is down and leads nowhere. It is a bridge with no ports, since many kernels lack `dummy`.
pub fn add_unconnected(interface: &str) -> io::Result<()> {
    let name = attribute(libc::IFLA_IFNAME, format!("{interface}\0").as_bytes());
    let kind = attribute(libc::IFLA_LINKINFO, &attribute(libc::IFLA_INFO_KIND, b"bridge"));
    request(libc::RTM_NEWLINK, libc::NLM_F_CREATE | libc::NLM_F_EXCL, &[ifinfomsg(0, 0), name, kind].concat())
}

/// Does to the interfaces now what the end of the namespace would do: nothing is reachable through them afterwards.
pub fn disconnect_all() -> io::Result<()> {
    for index in if_nameindex()?.iter().map(|link| link.index()).filter(|index| *index != LOOPBACK_INDEX) {
        ignoring(libc::ENODEV, request(libc::RTM_SETLINK, 0, &ifinfomsg(index, libc::IFF_UP)))?;
        // A physical device cannot be deleted. It stays down until the kernel gives it back to the host.
        let _ = request(libc::RTM_DELLINK, 0, &ifinfomsg(index, 0));
    }
    Ok(())
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    }
}

fn ifinfomsg(index: u32, flags_to_clear: i32) -> Vec<u8> {
    [[0; 4], index.to_ne_bytes(), [0; 4], flags_to_clear.to_ne_bytes()].concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn request(kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
    let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | flags) as u16;
    let length = (HEADER_SIZE + body.len()) as u32;
    let message = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
    rustix::net::send(&socket, &message, SendFlags::empty())?;

    // The answer is a header and a negated errno.
    let mut answer = [0; HEADER_SIZE + 4];
    rustix::net::recv(&socket, &mut answer, RecvFlags::empty())?;
    let [.., a, b, c, d] = answer;
    match -i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

fn ignoring(errno: i32, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.raw_os_error() == Some(errno) { Ok(()) } else { Err(error) })
}
