//! The block device (virtio 1.2, section 5.2).

mod disk;
mod rate_limit;

use std::io;
use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use event_manager::EventOps;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX,
    VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
    virtio_blk_config,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

pub use self::disk::{Disk, FileDisk, read_exact_at, write_all_at};
use self::rate_limit::RateLimit;
use crate::GuestRam;
use crate::device::{Device, Fault, Identity, Model, Turn, feature};
use crate::virtqueue::{Chain, QUEUE_SIZE, Virtqueue};

const SECTOR: u64 = 512;
const HEADER_LEN: usize = 16;
const DISCARD_LEN: usize = 16;
const SERIAL_LEN: usize = 20;
const STATUS_OK: u8 = 0;

/// The header and the status take a descriptor each.
const MAX_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;
const MAX_SEGMENT_BYTES: u32 = 128 << 10;
const MAX_REQUEST_BYTES: usize = (MAX_SEGMENTS * MAX_SEGMENT_BYTES) as usize;
const MAX_DISCARD_SECTORS: u32 = 1 << 21;
const DISCARD_ALIGNMENT_SECTORS: u32 = 8;

/// A turn ends once it has moved this much, counting each request as at least `MIN_REQUEST_COST`.
const BYTES_PER_TURN: usize = 2 << 20;
const MIN_REQUEST_COST: usize = 32 << 10;

/// How often a write that waits for room is tried again.
const ROOM_POLL: Duration = Duration::from_millis(250);

/// The status byte of a request that failed.
#[derive(Clone, Copy)]
enum Failure {
    Io = 1,
    Unsupported = 2,
}

impl From<io::Error> for Failure {
    fn from(_: io::Error) -> Self {
        Self::Io
    }
}

/// A request's header, and the size of its reply.
#[derive(Clone, Copy)]
struct Request {
    kind: u32,
    sector: u64,
    /// The number of writable bytes before the status byte.
    room: usize,
}

impl Request {
    fn parse(chain: &Chain<'_>) -> Result<Self, Fault> {
        let incomplete = || Fault::Driver("a block request lacks its header or its status");
        Ok(Self {
            kind: chain.readable.array(0).map(u32::from_le_bytes).ok_or_else(incomplete)?,
            sector: chain.readable.array(8).map(u64::from_le_bytes).ok_or_else(incomplete)?,
            room: chain.writable.len().checked_sub(1).ok_or_else(incomplete)?,
        })
    }
}

/// A disk with one request queue.
pub struct Block {
    disk: Box<dyn Disk>,
    sectors: u64,
    read_only: bool,
    serial: [u8; SERIAL_LEN],
    /// A driver that cannot ask for a flush may assume that every write is durable.
    write_through: bool,
    rate_limit: Option<RateLimit>,
}

impl Block {
    /// A device that stores its sectors in `disk`. The guest sees the first 20 bytes of `serial`.
    pub fn new(disk: Box<dyn Disk>, serial: &str) -> Self {
        let serial = std::array::from_fn(|index| serial.as_bytes().get(index).copied().unwrap_or(0));
        let sectors = disk.size() / SECTOR;
        let read_only = disk.is_read_only();
        Self { disk, sectors, read_only, serial, write_through: false, rate_limit: None }
    }

    /// Sets a rate limit, in bytes a second, over which requests wait. A request counts as at least 32 KiB.
    #[must_use]
    pub fn limited_to(self, bytes_per_second: Option<NonZeroU64>) -> Self {
        Self { rate_limit: bytes_per_second.map(RateLimit::new), ..self }
    }

    /// The byte offset of a range of whole sectors within the disk.
    fn locate(&self, sector: u64, len: u64) -> Result<u64, Failure> {
        let fits = sector.checked_add(len / SECTOR).is_some_and(|end| end <= self.sectors);
        if !fits || !len.is_multiple_of(SECTOR) {
            return Err(Failure::Io);
        }
        Ok(sector * SECTOR)
    }

    fn must_wait_for_room(&mut self, request: Request, chain: &Chain<'_>) -> bool {
        let payload = (chain.readable.len() - HEADER_LEN) as u64;
        request.kind == VIRTIO_BLK_T_OUT
            && !self.read_only
            && self
                .locate(request.sector, payload)
                .is_ok_and(|offset| !self.disk.has_room_for(offset, payload))
    }

    /// Returns the number of bytes written to the guest, without the status.
    fn execute(&mut self, request: Request, chain: &Chain<'_>) -> Result<usize, Failure> {
        let Request { kind, sector, room } = request;
        let payload = chain.readable.len() - HEADER_LEN;
        if payload.max(room) > MAX_REQUEST_BYTES {
            return Err(Failure::Io);
        }
        match kind {
            VIRTIO_BLK_T_IN => {
                let offset = self.locate(sector, room as u64)?;
                self.disk.read_at(offset, &chain.writable.range(0, room).collect::<Vec<_>>())?;
                return Ok(room);
            }
            VIRTIO_BLK_T_GET_ID => return Ok(chain.writable.write(0, &self.serial[..room.min(SERIAL_LEN)])),
            VIRTIO_BLK_T_OUT if self.read_only => return Err(Failure::Io),
            VIRTIO_BLK_T_OUT => {
                let offset = self.locate(sector, payload as u64)?;
                self.disk.write_at(offset, &chain.readable.range(HEADER_LEN, payload).collect::<Vec<_>>())?;
                if self.write_through {
                    self.disk.flush()?;
                }
            }
            VIRTIO_BLK_T_FLUSH => self.disk.flush()?,
            VIRTIO_BLK_T_DISCARD if payload == DISCARD_LEN && !self.read_only => self.discard(chain)?,
            _ => return Err(Failure::Unsupported),
        }
        Ok(0)
    }

    fn discard(&mut self, chain: &Chain<'_>) -> Result<(), Failure> {
        let sector = chain.readable.array(HEADER_LEN).map(u64::from_le_bytes).ok_or(Failure::Io)?;
        let sectors = chain.readable.array(HEADER_LEN + 8).map(u32::from_le_bytes).ok_or(Failure::Io)?;
        let flags = chain.readable.array(HEADER_LEN + 12).map(u32::from_le_bytes).ok_or(Failure::Io)?;
        if flags != 0 {
            return Err(Failure::Unsupported);
        }
        if sectors > MAX_DISCARD_SECTORS {
            return Err(Failure::Io);
        }
        if sectors == 0 {
            return Ok(());
        }
        let len = u64::from(sectors) * SECTOR;
        let offset = self.locate(sector, len)?;
        self.disk.discard(offset, len)?;
        Ok(())
    }
}

impl From<Block> for Device {
    fn from(block: Block) -> Self {
        Self(Box::new(block))
    }
}

impl Model for Block {
    fn identity(&self) -> Identity {
        let mut config = vec![0; size_of::<virtio_blk_config>()];
        macro_rules! set {
            ($field:ident = $value:expr) => {
                let bytes = $value.to_le_bytes();
                config[std::mem::offset_of!(virtio_blk_config, $field)..][..bytes.len()]
                    .copy_from_slice(&bytes);
            };
        }
        set!(capacity = self.sectors);
        set!(size_max = MAX_SEGMENT_BYTES);
        set!(seg_max = MAX_SEGMENTS);
        set!(max_discard_sectors = MAX_DISCARD_SECTORS);
        set!(max_discard_seg = 1_u32);
        set!(discard_sector_alignment = DISCARD_ALIGNMENT_SECTORS);
        let features = feature(VIRTIO_BLK_F_SIZE_MAX)
            | feature(VIRTIO_BLK_F_SEG_MAX)
            | feature(VIRTIO_BLK_F_FLUSH)
            | feature(if self.read_only { VIRTIO_BLK_F_RO } else { VIRTIO_BLK_F_DISCARD });
        Identity { device_type: VIRTIO_ID_BLOCK, features, queues: 1, config }
    }

    fn start(&mut self, features: u64) -> Result<(), Fault> {
        self.write_through = features & feature(VIRTIO_BLK_F_FLUSH) == 0;
        Ok(())
    }

    fn serve(
        &mut self,
        queues: &mut [Virtqueue],
        ram: &GuestRam,
        _: &mut EventOps<'_>,
    ) -> Result<Turn, Fault> {
        let requests = &mut queues[0];
        let mut spent = 0;
        while spent < BYTES_PER_TURN {
            if let Some(time) = self.rate_limit.as_ref().and_then(RateLimit::blocked_until) {
                return Ok(Turn::Later(time));
            }
            let Some(chain) = requests.pop(ram)? else { return Ok(Turn::Idle) };
            let request = Request::parse(&chain)?;
            if self.must_wait_for_room(request, &chain) {
                requests.put_back(1);
                return Ok(Turn::Later(Instant::now() + ROOM_POLL));
            }
            let room = request.room;
            let cost = (chain.readable.len() + room).clamp(MIN_REQUEST_COST, MAX_REQUEST_BYTES);
            if let Some(limit) = &mut self.rate_limit {
                limit.charge(cost);
            }
            spent += match request.kind {
                VIRTIO_BLK_T_IN if chain.readable.len() > HEADER_LEN => {
                    return Err(Fault::Driver("a block read names a read-only buffer"));
                }
                VIRTIO_BLK_T_OUT if room > 0 => {
                    return Err(Fault::Driver("a block write names a writable buffer"));
                }
                // These wait for the host's storage, however little they carry.
                VIRTIO_BLK_T_FLUSH | VIRTIO_BLK_T_DISCARD => BYTES_PER_TURN,
                VIRTIO_BLK_T_OUT if self.write_through => BYTES_PER_TURN,
                _ => cost,
            };
            let (status, written) = match self.execute(request, &chain) {
                Ok(written) => (STATUS_OK, written),
                Err(failure) => (failure as u8, 0),
            };
            chain.writable.write(room, &[status]);
            // The used length counts contiguous bytes from the start, so it omits a status after a gap.
            requests.complete(ram, chain.head, written + usize::from(written == room))?;
        }
        Ok(Turn::Unfinished)
    }
}
