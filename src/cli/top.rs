//! `nsrecord top`: the terminal and its keys, around a [`TopQuery`] that runs once a second.
//!
//! The query reads from a [`SampleSource`]: the files of `-i`, or else a recording of the whole
//! host that is kept in memory. A [`Screen`] owns the terminal meanwhile.

use super::input::{InputArgs, QueryContext, RecordingArgs, default_path};
use super::logger;
use super::sampling::SamplingArgs;
use super::signals::stop_signals;
use crate::agent::Recorder;
use crate::error::{Error, Result, ResultExt};
use crate::query::top::{Action, HISTORY_STEPS, Playback, RECENT_TIME, TopQuery};
use crate::reader::Inputs;
use crate::sink::MemoryStore;
use crate::view::top::{ScreenState, render};
use crate::view::{Style, Zone};
use crossterm::cursor::{Hide, Show};
use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::execute;
use crossterm::terminal::{self, EnterAlternateScreen, LeaveAlternateScreen};
use nix::sys::signal::{Signal, raise};
use nix::sys::signalfd::SignalFd;
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// How long a wait for a key lasts, and so how late a signal or a refresh can be noticed.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How many rows Page Up and Page Down move the cursor.
const PAGE_ROWS: isize = 20;

/// The flags of `nsrecord top`.
#[derive(clap::Args, Debug)]
#[command(
    after_help = "By itself it samples the whole host, which needs root. With a recording or a \
                  store it follows its end. With --since it replays that, or the default store, \
                  from then on. ? lists the keys."
)]
pub struct TopArgs {
    #[command(flatten)]
    recordings: RecordingArgs,
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten, next_help_heading = "Sampling")]
    sampling: SamplingArgs,
}

impl TopArgs {
    /// Runs the command until the user quits, a signal comes or the recorder fails.
    pub fn run(self) -> Result<ExitCode> {
        if !io::stdout().is_terminal() {
            return Err(Error::usage("top needs a terminal").with_remedy(
                "For a script, use `nsrecord -a --duration 5s -o - | nsrecord report -i -`.",
            ));
        }
        let signals = stop_signals(&[Signal::SIGQUIT])?;
        let input = self.input.and(self.recordings);
        let source = match input.paths() {
            [] if input.filters.has_start() => SampleSource::Files(vec![default_path()]),
            [] => SampleSource::start_recorder(self.sampling)?,
            paths => SampleSource::Files(paths.into()),
        };
        let mut context = input.with_inputs(source.open()?)?;
        context.inputs.set_shows_progress(false);
        run_screen(&source, context, &signals)?;
        if let SampleSource::Live { recorder, .. } = source {
            recorder.stop()?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Where `top` gets its samples.
enum SampleSource {
    /// From a recorder in this process, which keeps the last minute or so in memory.
    Live {
        recorder: Recorder,
        store: MemoryStore,
    },
    Files(Vec<PathBuf>),
}

impl SampleSource {
    fn start_recorder(sampling: SamplingArgs) -> Result<Self> {
        let store = MemoryStore::new(Duration::from_secs(HISTORY_STEPS as u64));
        let options = sampling.with_default_stats(Duration::from_secs(2)).options();
        let recorder = Recorder::start(&options, |_| Ok(Box::new(store.clone())))?;
        Ok(Self::Live { recorder, store })
    }

    /// Returns the recording as far as it has come.
    fn open(&self) -> Result<Inputs> {
        match self {
            Self::Live { store, .. } => {
                let mut inputs = Inputs::default();
                for file in store.files() {
                    inputs.add_reader("memory".into(), file)?;
                }
                Ok(inputs)
            }
            Self::Files(paths) => Inputs::open(paths),
        }
    }

    /// Returns whether [`Self::open`] may be called again, which is not so for a pipe.
    fn can_reopen(&self) -> bool {
        match self {
            Self::Live { .. } => true,
            Self::Files(paths) => paths.iter().all(|path| path.is_dir() || path.is_file()),
        }
    }

    fn has_failed(&self) -> bool {
        matches!(self, Self::Live { recorder, .. } if recorder.has_failed())
    }
}

/// Takes over the terminal, and redraws it after each refresh and each key.
fn run_screen(source: &SampleSource, context: QueryContext, signals: &SignalFd) -> Result<()> {
    let QueryContext { mut inputs, filter, zone } = context;
    // Importing a perf.data takes too long to do it every second.
    let follows_source = source.can_reopen() && !inputs.has_perf_data();
    let has_signal = || matches!(signals.read_signal(), Ok(Some(_)));
    let mut query = TopQuery::new(filter);

    Screen::restore_on_panic();
    let mut screen = Screen::enter()?;
    let mut state = ScreenState::default();
    state.has_color = Style::of_stdout().has_color;
    query.refresh(&inputs)?;
    screen.draw(&query, &zone, &mut state)?;
    let mut next_tick = Instant::now() + REFRESH_INTERVAL;
    while !has_signal() && !source.has_failed() {
        let command = if Instant::now() >= next_tick {
            next_tick = Instant::now() + REFRESH_INTERVAL;
            Some(Command::Query(Action::Tick))
        } else if !event::poll(POLL_INTERVAL)? {
            continue;
        } else if let Event::Key(key) = event::read()? {
            // While the help is shown, a key only closes it.
            let closes_help = std::mem::take(&mut state.shows_help);
            command_for(key).filter(|command| !closes_help || matches!(command, Command::Quit))
        } else {
            // The terminal may have another size.
            None
        };
        match command {
            Some(Command::Quit) => break,
            Some(Command::Suspend) => screen = screen.suspend()?,
            Some(Command::Help) => state.shows_help = true,
            Some(Command::Query(action)) if query.apply(action) => {
                // While it is paused, what is shown must not expire.
                if follows_source && query.playback() != Playback::Paused {
                    inputs.replace_files(source.open()?);
                }
                query.refresh(&inputs)?;
            }
            Some(Command::Query(_)) | None => {}
        }
        screen.draw(&query, &zone, &mut state)?;
    }
    Ok(())
}

/// What a key press asks for. In raw mode, Ctrl-C and Ctrl-Z are keys and not signals.
enum Command {
    Quit,
    Suspend,
    Help,
    Query(Action),
}

fn command_for(key: KeyEvent) -> Option<Command> {
    let has_control = key.modifiers == KeyModifiers::CONTROL;
    let is_shifted_arrow = key.modifiers == KeyModifiers::SHIFT && key.code.as_char().is_none();
    let step = if is_shifted_arrow { Duration::from_mins(1) } else { RECENT_TIME };
    let action = match key.code {
        KeyCode::Char('q') => return Some(Command::Quit),
        KeyCode::Char('c') if has_control => return Some(Command::Quit),
        KeyCode::Char('z') if has_control => return Some(Command::Suspend),
        KeyCode::Char('?') | KeyCode::F(1) => return Some(Command::Help),
        KeyCode::Left | KeyCode::Char('T') => Action::Earlier(step),
        KeyCode::Right | KeyCode::Char('t') => Action::Later(step),
        KeyCode::Char('[') => Action::Earlier(Duration::from_hours(1)),
        KeyCode::Char(']') => Action::Later(Duration::from_hours(1)),
        KeyCode::Char('z') => Action::Follow,
        KeyCode::Up | KeyCode::Char('k') => Action::Move(-1),
        KeyCode::Down | KeyCode::Char('j') => Action::Move(1),
        KeyCode::PageUp => Action::Move(-PAGE_ROWS),
        KeyCode::PageDown => Action::Move(PAGE_ROWS),
        KeyCode::Home => Action::Move(isize::MIN),
        KeyCode::End => Action::Move(isize::MAX),
        KeyCode::Enter | KeyCode::Char('l') => Action::Open,
        KeyCode::Char('f') => Action::OpenFunctions,
        KeyCode::Esc | KeyCode::Backspace | KeyCode::Char('h') => Action::Back,
        KeyCode::Char(' ') => Action::TogglePause,
        _ => return None,
    };
    Some(Command::Query(action))
}

/// The terminal in full-screen mode, with the log muted. Dropping it restores both.
struct Screen(Terminal<CrosstermBackend<io::Stdout>>);

impl Screen {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        logger::mute();
        execute!(io::stdout(), EnterAlternateScreen, Hide)?;
        Ok(Self(Terminal::new(CrosstermBackend::new(io::stdout()))?))
    }

    fn restore() {
        let left_screen = execute!(io::stdout(), Show, LeaveAlternateScreen);
        let left_raw_mode = terminal::disable_raw_mode();
        logger::unmute();
        left_screen.and(left_raw_mode).ok_or_debug("cannot restore the terminal");
    }

    /// Makes a panic of the main thread restore the terminal first, so that its message is seen.
    fn restore_on_panic() {
        let report_panic = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if std::thread::current().name() == Some("main") {
                Self::restore();
            }
            report_panic(panic);
        }));
    }

    /// Gives the terminal back and stops the process, until the shell continues it.
    fn suspend(self) -> io::Result<Self> {
        drop(self);
        raise(Signal::SIGTSTP).ok_or_debug("cannot suspend the process");
        Self::enter()
    }

    fn draw(&mut self, query: &TopQuery, zone: &Zone, state: &mut ScreenState) -> io::Result<()> {
        self.0.draw(|frame| render(frame, query, zone, state)).map(drop)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        Self::restore();
    }
}
