//! Gives a network interface an address, through rtnetlink.

use std::io;
use std::net::IpAddr;

use nix::libc;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER_SIZE: usize = size_of::<libc::nlmsghdr>();

/// Acts in this thread's network namespace. It is no error if the interface has the address already.
pub fn add(interface: &str, address: IpAddr, prefix_length: u8) -> io::Result<()> {
    let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let index = rustix::net::netdevice::name_to_index(&socket, interface)?;
    let (family, octets) = match address {
        IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
        IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
    };
    let ifaddrmsg = [[family as u8, prefix_length, 0, libc::RT_SCOPE_UNIVERSE], index.to_ne_bytes()].concat();
    let rtattr = [(4 + octets.len() as u16).to_ne_bytes(), libc::IFA_LOCAL.to_ne_bytes()].concat();
    let body = [ifaddrmsg, rtattr, octets].concat();
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE | libc::NLM_F_EXCL) as u16;
    let length = (HEADER_SIZE + body.len()) as u32;
    let header = [&length.to_ne_bytes()[..], &libc::RTM_NEWADDR.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]].concat();
    rustix::net::send(&socket, &[header, body].concat(), SendFlags::empty())?;

    // The answer is a header and a negated errno.
    let mut answer = [0; HEADER_SIZE + 4];
    rustix::net::recv(&socket, &mut answer, RecvFlags::empty())?;
    let [.., a, b, c, d] = answer;
    match -i32::from_ne_bytes([a, b, c, d]) {
        0 | libc::EEXIST => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}
