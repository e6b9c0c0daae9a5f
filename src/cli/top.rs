//! `nsrecord top`: the terminal and its keys, around a recording in memory or a store.

use super::input::InputArguments;
use super::record::stop_signals;
use super::sampling::SamplingArguments;
use crate::agent::Recorder;
use crate::clock::SECOND;
use crate::error::{Error, Result};
use crate::format::Sealed;
use crate::query::Inputs;
use crate::sink::{Output, Rotation};
use crate::sys::lock;
use crate::view::top::{Action, HISTORY_SECONDS, Top};
use crate::view::{Style, Zone};
use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::terminal::{
    self, Clear, ClearType, DisableLineWrap, EnableLineWrap, EnterAlternateScreen,
    LeaveAlternateScreen,
};
use crossterm::{cursor, execute, queue, style};
use nix::sys::signal::{Signal, raise};
use std::collections::VecDeque;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

#[derive(clap::Args, Debug)]
#[command(
    after_help = "Without -i it samples the whole host, which needs root. With -i it follows the end of a recording or a store."
)]
pub struct TopArguments {
    #[command(flatten)]
    input: InputArguments,
    #[command(flatten, next_help_heading = "Sampling")]
    sampling: SamplingArguments,
}

/// The last minute or so of a recording, as a store in memory.
#[derive(Clone, Default)]
struct Recent(Arc<Mutex<VecDeque<Arc<Vec<u8>>>>>);

impl Recent {
    const FILE_SECONDS: usize = 20;

    fn inputs(&self) -> Result<Inputs> {
        let (files, mut inputs) = (lock(&self.0).clone(), Inputs::default());
        files.into_iter().try_for_each(|file| inputs.add_source("memory".into(), file))?;
        Ok(inputs)
    }
}

impl Output for Recent {
    fn write(&mut self, sealed: &Sealed, starts_file: bool) -> Result<()> {
        let mut files = lock(&self.0);
        match files.back_mut().filter(|_| !starts_file) {
            Some(file) => Arc::make_mut(file).extend(&sealed.bytes),
            None => files.push_back(sealed.bytes.clone().into()),
        }
        if files.len() > HISTORY_SECONDS / Self::FILE_SECONDS + 2 {
            files.pop_front();
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    fn rotation(&self) -> Rotation {
        Rotation { nanos: Self::FILE_SECONDS as u64 * SECOND, bytes: 16 << 20 }
    }
}

/// The terminal in full-screen mode, until this is dropped.
struct Screen;

impl Screen {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        log::set_max_level(log::LevelFilter::Off);
        execute!(io::stdout(), EnterAlternateScreen, cursor::Hide, DisableLineWrap).map(|()| Self)
    }

    fn restore() {
        let _ = execute!(io::stdout(), EnableLineWrap, cursor::Show, LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
        log::set_max_level(log::LevelFilter::Info);
    }

    fn draw(&self, top: &Top, zone: &Zone) -> io::Result<()> {
        let ((width, height), mut bytes) = (terminal::size()?, Vec::new());
        for (row, (line, stands_out)) in
            (0..height).zip(top.lines(zone, width.into(), height.into()))
        {
            let look = if stands_out && Style::of_stdout().color {
                style::Attribute::Reverse
            } else {
                style::Attribute::Reset
            };
            queue!(
                bytes,
                cursor::MoveTo(0, row),
                Clear(ClearType::CurrentLine),
                style::SetAttribute(look),
                style::Print(line),
                style::SetAttribute(style::Attribute::Reset)
            )?;
        }
        io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        Self::restore();
    }
}

fn action_of(key: KeyCode) -> Option<Action> {
    Some(match key {
        KeyCode::Up | KeyCode::Char('k') => Action::Move(-1),
        KeyCode::Down | KeyCode::Char('j') => Action::Move(1),
        KeyCode::PageUp => Action::Move(-20),
        KeyCode::PageDown => Action::Move(20),
        KeyCode::Home => Action::Move(isize::MIN),
        KeyCode::End => Action::Move(isize::MAX),
        KeyCode::Enter | KeyCode::Right | KeyCode::Char('l') => Action::Descend,
        KeyCode::Char('f') => Action::Functions,
        KeyCode::Esc | KeyCode::Left | KeyCode::Backspace | KeyCode::Char('h') => Action::Ascend,
        KeyCode::Char(' ') => Action::Pause,
        _ => return None,
    })
}

impl TopArguments {
    pub fn run(self) -> Result<ExitCode> {
        if !io::stdout().is_terminal() {
            return Err(Error::usage("top needs a terminal").remedy(
                "For a script, use `nsrecord -a --duration 5s -o - | nsrecord report -i -`.",
            ));
        }
        let (signals, recent, paths) =
            (stop_signals(&[Signal::SIGQUIT])?, Recent::default(), self.input.paths.clone());
        let current = || {
            if paths.is_empty() {
                recent.inputs()
            } else {
                Inputs::open(&paths, crate::convert::import::convert)
            }
        };
        let recorder = paths
            .is_empty()
            .then(|| Recorder::start(&self.sampling.options(), |_| Ok(Box::new(recent.clone()))))
            .transpose()?;
        let reading = self.input.with_inputs(current()?)?;
        // A pipe can be read only once, and a perf.data is converted only once.
        let follows = !reading.inputs.has_converted
            && paths.iter().all(|path| path.is_dir() || path.is_file());
        let (mut top, mut inputs, zone) = (Top::new(reading.filter), reading.inputs, reading.zone);
        let report_panic = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if std::thread::current().name() == Some("main") {
                Screen::restore();
            }
            report_panic(panic);
        }));
        let mut screen = Screen::enter()?;
        let mut next_refresh = Instant::now();
        while !matches!(signals.read_signal(), Ok(Some(_)))
            && !recorder.as_ref().is_some_and(Recorder::has_failed)
        {
            if Instant::now() >= next_refresh {
                if follows && !top.is_paused() {
                    inputs = Inputs { debug_folders: inputs.debug_folders, ..current()? };
                }
                top.refresh(&inputs)?;
                screen.draw(&top, &zone)?;
                next_refresh = Instant::now() + Duration::from_secs(1);
            }
            if !event::poll(Duration::from_millis(200))? {
                continue;
            }
            match event::read()? {
                Event::Key(
                    KeyEvent { code: KeyCode::Char('q'), .. }
                    | KeyEvent { code: KeyCode::Char('c'), modifiers: KeyModifiers::CONTROL, .. },
                ) => break,
                Event::Key(KeyEvent {
                    code: KeyCode::Char('z'),
                    modifiers: KeyModifiers::CONTROL,
                    ..
                }) => {
                    drop(screen);
                    let _ = raise(Signal::SIGTSTP);
                    screen = Screen::enter()?;
                }
                Event::Key(key) if action_of(key.code).is_some_and(|action| top.act(action)) => {
                    top.refresh(&inputs)?
                }
                _ => {}
            }
            screen.draw(&top, &zone)?;
        }
        drop(screen);
        recorder.map(Recorder::stop).transpose().map(|_| ExitCode::SUCCESS)
    }
}
