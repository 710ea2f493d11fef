// A model of one shard's primary and backups, for Spin. README.md says what it checks and what it
// leaves out, and `check` runs it.

// Bounds.
#ifndef COPIES
#define COPIES 2
#endif
#ifndef TERMS
#define TERMS 3
#endif
#ifndef ENTRIES
#define ENTRIES 2
#endif
#ifndef FAULTS  // Crashes and clean stops. Suspicions and lost messages are not counted.
#define FAULTS 1
#endif
#ifndef FILLS
#define FILLS 1
#endif
#define RECORDS (TERMS + COPIES + 2 * FILLS + 1)  // Spin reports an index past this.

// Sets are bit masks. An incarnation is a set of one, and a log is a set of entries, which are
// numbered in the order in which they were made.
#if COPIES > 3 || TERMS > 4 || ENTRIES > 4 || FILLS > 2 || COPIES + FILLS + FAULTS > 8
#error "the bounds are larger than the model is written for"
#endif
#define BIT(n) (1 << (n))
#define WITHIN(a, b) (((a) & ~(b)) == 0)
#define LENGTH(log) (((log) & 1) + ((log) >> 1 & 1) + ((log) >> 2 & 1) + ((log) >> 3 & 1))
#define FILL_INCARNATION(n) BIT(COPIES + (n))
#define RESTART_INCARNATION(n) BIT(COPIES + FILLS + (n))

// MUTANT breaks one rule, so that a property must fail.
#define NO_FENCING 1          // Appends are accepted whatever their term, and by primaries too.
#define NO_COMPARE 2          // A swap lands whatever the record's version.
#define UNCONFIRMED_LOOKUP 3  // A lookup waits for entries, but not for a message sent after it.
#define SLOT_NAMES 4          // Records name slots, so a restarted process has its old name.
#define LIST_EARLY 5          // A filled copy is listed before it has caught up.
#define LIST_UNREQUIRED 6     // Replies do not wait for a copy that is about to be listed.
#define NO_RECONCILE 7        // A new primary serves without asking how far its backups are.
#define KEEP_REPLIES 8        // A primary that has handed over keeps its held replies.
#define REUSE_STATE 9         // Saved state is kept after it has been loaded.
#define STALE_RESUME 10       // A copy resumes from a record that is older than its saved state.
#define SERVE_BEHIND 11       // A new primary serves although a backup is ahead of it.
#define SILENT_LOSS 12        // A copy forgets that it swapped itself in without the data.
#ifndef MUTANT
#define MUTANT 0
#endif

// WITNESS fails `not_witnessed` when a copy that this event made primary acknowledges an update.
#define FAILOVER 1
#define SWITCHOVER 2
#define HANDOVER_TO_AHEAD 3
#define FILL 4  // The filled copy is the next term's primary.
#define RESUME 5
#define DECLARED_LOSS 6
#ifndef WITNESS
#define WITNESS 0
#endif

// ---- State ----

typedef Record {
  byte term;
  byte primary;
  byte backups
}
// By version. Version 0 is empty: it is what a new process knows.
Record record[RECORDS];
byte newest = 1;

#define FOLLOWING 0  // A backup, a copy that is being filled, or a spare.
#define RECONCILING 1
#define SERVING 2

#define IDLE 0
#define STREAMING 1
#define REQUIRED 2

typedef Copy {
  byte incarnation;
  byte log;
  byte term;   // The highest that it knows, from records or appends.
  byte known;  // The version of the newest record that it knows.
  byte role;
  bool declares_loss;  // It has swapped itself in without the data.
  byte resume_term;    // The term in which it has proposed to serve its saved state.

  // A reconciling primary's backups that have answered, by how their logs compare with its own.
  byte ahead;
  byte not_ahead;

  // A serving primary's fill.
  byte fill;
  byte fill_stage;
  byte fill_holds;  // How many entries the copy has acknowledged, plus 1. 0: it has not answered.
  byte fill_needs;  // The same measure of the log when the copy became required.

  // On disk.
  byte saved_incarnation;
  byte saved_log;
  byte saved_term
}
Copy copy[COPIES];

// The network. A term's log only grows, so this stands for every Append that the term's primary
// could have sent. Each may arrive at any time, often or never, even after its sender has gone.
typedef Appends {
  byte to;
  byte log
}
Appends appends[TERMS + 1];

// The Append that opens each fill.
typedef Invitation {
  byte term;
  byte to
}
Invitation invitation[FILLS + 1];

// The held reply that the model follows. Replies affect no copy and no other reply, and to break a
// property takes two at most: one that promises some entries, and then a lookup that lacks them.
typedef Reply {
  byte from;
  byte term;
  byte shows;    // The log when the reply was made.
  byte cleared;  // Who has accepted an Append since the call arrived, and holds as many entries.
  bool stale;    // It lacks something that had been promised when the call arrived.
  bool witness
}
Reply reply;

// What has been used of the bounds.
byte entries, faults, fills;

// History, which only the properties read.
byte led_terms;
byte served_term = 1;  // The highest term in which a copy has served.
byte loss_term;        // The highest term in which a loss was declared.
byte promised;         // The entries that replies have acknowledged or shown since then.
byte witness, witness_term;

byte choice;
hidden byte i, j, set, in_use;  // Scratch, which is no part of the state.

#define ME copy[_pid]
#define KNOWN record[ME.known]
#define NAMES(r) (r.primary | r.backups)
#define IS_BACKUP (ME.role == FOLLOWING && (KNOWN.backups & ME.incarnation))
#define HOLDS_REPLY (reply.from == ME.incarnation)
#define REQUIRED_FILL (ME.fill_stage == REQUIRED && MUTANT != LIST_UNREQUIRED -> ME.fill : 0)
#define REQUIRED_COPIES ((KNOWN.backups | REQUIRED_FILL) & ~ME.incarnation)
#define FENCES(c, t) (MUTANT != NO_FENCING && (t) < c.term)
#define ACCEPTS(t) (!FENCES(ME, t) && (ME.role == FOLLOWING || MUTANT == NO_FENCING))
#define EACH_COPY(c) for (c : 0 .. COPIES - 1)
#define OF_ALL(field) (copy[0].field | copy[1].field | copy[COPIES - 1].field)

// An `if` with no `else`, which in Promela would block.
#define WHEN(condition) if :: (condition) ->
#define END :: else fi

// Leaves any one member of the set in `choice`.
#define CHOOSE(members) choice = (members); KeepOne()
inline KeepOne() {
  if
  :: choice & 1 -> choice = 1
  :: choice & 2 -> choice = 2
  :: choice & 4 -> choice = 4
  :: choice & 8 -> choice = 8
  :: choice & 16 -> choice = 16
  :: choice & 32 -> choice = 32
  :: choice & 64 -> choice = 64
  :: choice & 128 -> choice = 128
  fi
}

// ---- Properties ----

// These give each assertion a name in Spin's report. Define ONLY as one of them to ignore the rest.
hidden byte one_primary_a_term = true;
hidden byte nothing_promised_is_lost = true;
hidden byte lookups_are_fresh = true;
hidden byte not_witnessed = true;

inline Require(property, condition) {
  property = (condition);
#ifdef ONLY
  assert(ONLY)
#else
  assert(property)
#endif
}

// A deposed primary may go on serving without later terms' entries, but `lookups_are_fresh` says
// that it cannot answer.
inline CheckServingCopies() {
  EACH_COPY(i) {
    WHEN(copy[i].role == SERVING && record[copy[i].known].term >= served_term)
      served_term = record[copy[i].known].term;
      Require(nothing_promised_is_lost, WITHIN(promised, copy[i].log))
    END
  };
  skip  // A d_step may not end with a loop.
}

inline Witness(event, who, in_term) {
  WHEN(WITNESS == event) witness = who; witness_term = in_term END
}

// ---- Calls ----

inline Apply() {
  ME.log = ME.log | BIT(entries);
  entries++
}

inline HoldReply() {
  reply.from = ME.incarnation; reply.term = KNOWN.term; reply.shows = ME.log
}

inline Update() {
  Apply();
  HoldReply();
  reply.witness = ME.incarnation == witness && KNOWN.term == witness_term
}

inline Lookup() {
  HoldReply();
  reply.stale = !WITHIN(promised, ME.log);
#if MUTANT == UNCONFIRMED_LOOKUP
  EACH_COPY(i) {
    WHEN(WITHIN(ME.log, copy[i].log)) reply.cleared = reply.cleared | copy[i].incarnation END
  };
  skip
#endif
}

inline ForgetReply() {
  reply.from = 0; reply.term = 0; reply.shows = 0; reply.cleared = 0;
  reply.stale = false; reply.witness = false
}

inline ReleaseReply() {
  Require(lookups_are_fresh, !reply.stale);
  Require(not_witnessed, !reply.witness);
  WHEN(reply.term >= loss_term) promised = promised | reply.shows END;
  ForgetReply()
}

// ---- Roles ----

inline EndFill() {
  ME.fill = 0; ME.fill_stage = IDLE; ME.fill_holds = 0; ME.fill_needs = 0
}

inline StepDown() {
  ME.role = FOLLOWING; ME.ahead = 0; ME.not_ahead = 0;
  EndFill();
  WHEN(HOLDS_REPLY && !(MUTANT == KEEP_REPLIES && (KNOWN.backups & ME.incarnation)))
    ForgetReply()
  END
}

inline Lead() {
  Require(one_primary_a_term, !(led_terms & BIT(KNOWN.term)));
  led_terms = led_terms | BIT(KNOWN.term);
  WHEN(ME.declares_loss)
    ME.declares_loss = false; ME.log = 0;
    loss_term = KNOWN.term; promised = 0
  END;
  ME.role = (KNOWN.backups == 0 || MUTANT == NO_RECONCILE -> SERVING : RECONCILING);
  appends[KNOWN.term].to = KNOWN.backups
}

inline EraseSavedState() {
  ME.saved_incarnation = 0; ME.saved_log = 0; ME.saved_term = 0
}

inline Learn(version) {
  j = KNOWN.term;  // Before.
  ME.known = version;
  WHEN(KNOWN.term > ME.term) ME.term = KNOWN.term END;
  WHEN(KNOWN.term != j || KNOWN.primary != ME.incarnation) StepDown() END;

  // The record is one that it proposed for its saved state.
  WHEN(KNOWN.term == ME.resume_term && KNOWN.primary == ME.saved_incarnation)
    ME.incarnation = ME.saved_incarnation; ME.log = ME.saved_log; ME.declares_loss = false;
    WHEN(MUTANT != REUSE_STATE) EraseSavedState() END
  END;
  WHEN(KNOWN.term >= ME.resume_term) ME.resume_term = 0 END;

  WHEN(ME.role == FOLLOWING && KNOWN.primary == ME.incarnation) Lead() END;

  // A swap that would list the filled copy has landed by now, or never will.
  if
  :: KNOWN.backups & ME.fill -> EndFill()
  :: else -> WHEN(ME.fill_stage == REQUIRED) ME.fill_stage = IDLE; ME.fill_needs = 0 END
  fi
}

inline Restart() {
  ME.known = 0;
  StepDown();
  ME.log = 0; ME.term = 0; ME.declares_loss = false; ME.resume_term = 0;
  WHEN(MUTANT != SLOT_NAMES) ME.incarnation = RESTART_INCARNATION(faults) END;
  faults++
}

// ---- The arbiter ----

// The caller learns the outcome as anyone does: later, or never. That covers a swap that lands
// late, which no copy can tell from one that landed at once and that none has heard of.
#define CAN_SWAP (ME.known == newest || MUTANT == NO_COMPARE && ME.known != 0)
#define CAN_START_TERM (CAN_SWAP && KNOWN.term < TERMS)

inline Swap(new_term, new_primary, new_backups) {
  newest++;
  record[newest].term = new_term;
  record[newest].primary = new_primary;
  record[newest].backups = new_backups
}

inline HandOver(event) {
  Swap(KNOWN.term + 1, choice, KNOWN.backups & ~choice | ME.incarnation);
  Witness(event, choice, KNOWN.term + 1)
}

// ---- Appends ----

inline SendLogs() {
  EACH_COPY(i) {
    WHEN(copy[i].role != FOLLOWING) appends[record[copy[i].known].term].log = copy[i].log END
  }
}

// The primary has the answer at once, but may act on it at any later time, or never. That covers
// answers that are late or lost.
inline Answer(t) {
  WHEN(t > ME.term) ME.term = t END;
  EACH_COPY(i) {
    WHEN(copy[i].role != FOLLOWING && record[copy[i].known].term == t)
      WHEN(copy[i].role == RECONCILING)
        if
        :: LENGTH(ME.log) > LENGTH(copy[i].log) -> copy[i].ahead = copy[i].ahead | ME.incarnation
        :: else -> copy[i].not_ahead = copy[i].not_ahead | ME.incarnation
        fi
      END;
      WHEN(copy[i].fill == ME.incarnation) copy[i].fill_holds = LENGTH(ME.log) + 1 END
    END
  };
  WHEN(reply.term == t && LENGTH(ME.log) >= LENGTH(reply.shows))
    reply.cleared = reply.cleared | ME.incarnation
  END
}

// The receiver goes by numbers alone: it cannot tell that its own entries are different ones.
inline HoldNextEntry(t) {
  set = appends[t].log;
  for (i : 1 .. LENGTH(ME.log)) { set = set & (set - 1) };
  ME.log = ME.log | (set & ~(set - 1))
}

#define RECEIVES(t) ((appends[t].to & ME.incarnation) && ACCEPTS(t))
inline Receive(t) {
  if
  :: d_step { RECEIVES(t) -> Answer(t) }
  :: d_step {
       RECEIVES(t) && LENGTH(appends[t].log) > LENGTH(ME.log) -> HoldNextEntry(t); Answer(t)
     }
  fi
}

inline ReceiveInvitation(n) {
  d_step {
    invitation[n].to == ME.incarnation && ACCEPTS(invitation[n].term) ->
    ME.incarnation = FILL_INCARNATION(n); ME.log = 0; ME.declares_loss = false;
    j = invitation[n].term;
    appends[j].to = appends[j].to | ME.incarnation;
    Answer(j)
  }
}

// ---- Keeping the search small ----

// A record that does not make a follower primary only lets it swap, which it may put off, and has
// it refuse older terms, which looks like a lost message. So a follower is given such records at
// once, but its term is not raised. That allows every real history, and some more.
inline AdvanceFollowers() {
  EACH_COPY(i) {
    set = copy[i].incarnation | copy[i].saved_incarnation;
    do
    :: copy[i].role == FOLLOWING && copy[i].known < newest &&
           !(record[copy[i].known + 1].primary & set) ->
       copy[i].known++
    :: else -> break
    od
  }
}

// The rest erase what can no longer matter, so that states that differ only in it are one state.

// Records that every copy is past. Later versions move down.
inline EraseOldRecords() {
  set = newest;
  EACH_COPY(i) { WHEN(copy[i].known != 0 && copy[i].known < set) set = copy[i].known END };
  set--;
  WHEN(set > 0)
    for (i : 1 .. newest) {
      j = (i + set <= newest -> i + set : 0);
      record[i].term = record[j].term;
      record[i].primary = record[j].primary;
      record[i].backups = record[j].backups
    };
    newest = newest - set;
    EACH_COPY(i) { WHEN(copy[i].known != 0) copy[i].known = copy[i].known - set END }
  END
}

// The logs and terms of spares, which are in no record and no fill. Leaves the others in `in_use`.
inline EraseSpares() {
  in_use = OF_ALL(fill);
  for (i : 1 .. newest) { in_use = in_use | NAMES(record[i]) };
  EACH_COPY(i) { WHEN(!(copy[i].incarnation & in_use)) copy[i].log = 0; copy[i].term = 0 END }
}

// Messages that no copy will ever accept, and those to spares.
inline EraseDeadMessages() {
  for (j : 1 .. TERMS) {
    set = 0;
    EACH_COPY(i) { WHEN(!FENCES(copy[i], j)) set = set | copy[i].incarnation END };
    appends[j].to = appends[j].to & set & in_use;
    WHEN(appends[j].to == 0) appends[j].log = 0 END;
    for (i : 0 .. FILLS - 1) {
      WHEN(invitation[i].term == j && !(invitation[i].to & set))
        invitation[i].term = 0; invitation[i].to = 0
      END
    }
  }
}

// ---- What a copy may do ----

inline Step() {
  if
  // Calls. The model follows a reply that would be the first promise, or that would be stale.
#define CAN_FOLLOW (ME.role == SERVING && reply.from == 0)
  :: d_step { ME.role == SERVING && entries < ENTRIES -> Apply() }
  :: d_step { CAN_FOLLOW && promised == 0 && entries < ENTRIES -> Update() }
  :: d_step { CAN_FOLLOW && promised == 0 && ME.log != 0 -> Lookup() }
  :: d_step { CAN_FOLLOW && !WITHIN(promised, ME.log) -> Lookup() }
  :: d_step { HOLDS_REPLY && WITHIN(REQUIRED_COPIES, reply.cleared) -> ReleaseReply() }

  // Hear from a primary, or of any newer record.
  :: Receive(1)
  :: Receive(2)
#if TERMS > 2
  :: Receive(3)
#endif
#if TERMS > 3
  :: Receive(4)
#endif
  :: ReceiveInvitation(0)
#if FILLS > 1
  :: ReceiveInvitation(1)
#endif
  :: ME.known < newest ->
     select (choice : ME.known + 1 .. newest);
     skip;  // `select` is a loop, which may not end by jumping into a d_step.
     d_step { Learn(choice) }

  // A backup takes over, or leaves.
  :: d_step {
       IS_BACKUP && CAN_START_TERM ->
       Swap(KNOWN.term + 1, ME.incarnation, KNOWN.backups & ~ME.incarnation);
       Witness(FAILOVER, ME.incarnation, KNOWN.term + 1)
     }
  :: d_step {
       IS_BACKUP && CAN_SWAP -> Swap(KNOWN.term, KNOWN.primary, KNOWN.backups & ~ME.incarnation)
     }

  // A new primary serves, or hands over to a backup that is ahead.
  :: d_step {
       ME.role == RECONCILING &&
           WITHIN(KNOWN.backups, ME.not_ahead | (MUTANT == SERVE_BEHIND -> ME.ahead : 0)) ->
       ME.role = SERVING; ME.ahead = 0; ME.not_ahead = 0
     }
  :: (ME.ahead & KNOWN.backups) && CAN_START_TERM ->
     CHOOSE(ME.ahead & KNOWN.backups); d_step { HandOver(HANDOVER_TO_AHEAD) }

  // A primary switches over, or drops a copy that it waits for.
  :: ME.role == SERVING && KNOWN.backups && CAN_START_TERM ->
     CHOOSE(KNOWN.backups); d_step { HandOver(SWITCHOVER) }
  :: ME.role != FOLLOWING && REQUIRED_COPIES && CAN_SWAP ->
     CHOOSE(REQUIRED_COPIES); d_step { Swap(KNOWN.term, ME.incarnation, KNOWN.backups & ~choice) }

  // A fill: invite, require, list. If another swap gets in first, require the copy again.
#define UNLISTED (OF_ALL(incarnation) & ~NAMES(KNOWN))
  :: ME.role == SERVING && ME.fill_stage != REQUIRED && fills < FILLS && UNLISTED ->
     CHOOSE(UNLISTED);
     d_step {
       EndFill();
       invitation[fills].term = KNOWN.term; invitation[fills].to = choice;
       ME.fill = FILL_INCARNATION(fills); ME.fill_stage = STREAMING;
       fills++
     }
  :: d_step {
       ME.fill_stage == STREAMING -> ME.fill_stage = REQUIRED; ME.fill_needs = LENGTH(ME.log) + 1
     }
  :: d_step {
       ME.fill_stage == REQUIRED && CAN_SWAP &&
           (ME.fill_holds >= ME.fill_needs || MUTANT == LIST_EARLY) ->
       Swap(KNOWN.term, ME.incarnation, KNOWN.backups | ME.fill);
       Witness(FILL, ME.fill, KNOWN.term + 1)
     }
  :: d_step {
       ME.fill && ME.fill_stage == IDLE && fills < FILLS -> ME.fill_stage = STREAMING; fills++
     }

  // A crash, a crash that also loses the disk, and a clean stop.
  :: d_step { faults < FAULTS -> Restart() }
  :: d_step { faults < FAULTS && ME.saved_incarnation -> EraseSavedState(); Restart() }
  :: d_step {
       faults < FAULTS && (NAMES(KNOWN) & ME.incarnation) ->
       ME.saved_incarnation = ME.incarnation; ME.saved_log = ME.log; ME.saved_term = ME.term;
       Restart()
     }

  // Resume from saved state. If the swap loses, the winner may name the same primary and term.
  :: d_step {
       (NAMES(KNOWN) & ME.saved_incarnation) && KNOWN.term < TERMS &&
           (KNOWN.term >= ME.saved_term || MUTANT == STALE_RESUME) ->
       ME.resume_term = KNOWN.term + 1;
       WHEN(CAN_SWAP)
         Swap(ME.resume_term, ME.saved_incarnation, 0);
         Witness(RESUME, ME.saved_incarnation, ME.resume_term)
       END
     }

  // Go on without the data, if every listed incarnation is gone.
  :: d_step {
       CAN_START_TERM && !(NAMES(KNOWN) & (OF_ALL(incarnation) | OF_ALL(saved_incarnation))) ->
       ME.declares_loss = MUTANT != SILENT_LOSS;
       Swap(KNOWN.term + 1, ME.incarnation, 0);
       Witness(DECLARED_LOSS, ME.incarnation, KNOWN.term + 1)
     }
  fi
}

// Copy 0 starts as the primary of term 1, and the others as its backups.
active [COPIES] proctype Slot() {
  d_step {
    _pid == 0 || led_terms ->
    WHEN(_pid == 0)
      record[1].term = 1; record[1].primary = BIT(0); record[1].backups = BIT(COPIES) - 2;
      EACH_COPY(i) { copy[i].incarnation = BIT(i); copy[i].term = 1; copy[i].known = 1 };
      Lead();
      ME.role = SERVING
    END
  };
end:
  do
  :: atomic {
       Step();
       d_step {
         choice = 0;
         SendLogs();
         AdvanceFollowers(); EraseOldRecords(); EraseSpares(); EraseDeadMessages();
         CheckServingCopies()
       }
     }
  od
}
