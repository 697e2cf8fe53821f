//! How much more the guest can take on a connection (virtio 1.2, section 5.10.6.3).

use std::collections::VecDeque;

use super::packet::Header;

/// Linux also charges a socket about 600 bytes for each unread packet, and resets the connection when
/// that alone exceeds its buffer. Byte credit does not prevent this, so packets are counted as well.
const PACKET_CHARGE: u32 = 1024;
const MAX_UNREAD_PACKETS: u32 = 1024;

#[derive(Default)]
pub(super) struct Credit {
    buffer_size: u32,
    /// The total of bytes sent to the guest. It wraps.
    sent: u32,
    /// The total of bytes that the guest has read. It wraps.
    consumed: u32,
    /// The value of `sent` after each packet that the guest has not finished reading.
    unread: VecDeque<u32>,
}

impl Credit {
    pub fn update(&mut self, header: &Header) {
        self.buffer_size = header.buf_alloc;
        self.consumed = header.fwd_cnt;
        let outstanding = self.outstanding();
        while self.unread.front().is_some_and(|&end| self.sent.wrapping_sub(end) >= outstanding) {
            self.unread.pop_front();
        }
    }

    pub fn spend(&mut self, bytes: u32) {
        self.sent = self.sent.wrapping_add(bytes);
        self.unread.push_back(self.sent);
    }

    pub fn buffer_size(&self) -> u32 {
        self.buffer_size
    }

    /// How many more bytes the guest can take.
    pub fn bytes(&self) -> u32 {
        self.buffer_size.saturating_sub(self.outstanding())
    }

    /// How many more packets the guest can take.
    pub fn packets(&self) -> usize {
        let limit = (self.buffer_size / PACKET_CHARGE).clamp(1, MAX_UNREAD_PACKETS);
        (limit as usize).saturating_sub(self.unread.len())
    }

    fn outstanding(&self) -> u32 {
        self.sent.wrapping_sub(self.consumed)
    }
}
